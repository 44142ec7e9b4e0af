"""A trained model as a RobustBench submission or a timm folder. Each export is loaded back and compared."""

from art_s2o.export.robustbench import Submission, export_robustbench
from art_s2o.export.timm import export_timm

__all__ = ["Submission", "export_robustbench", "export_timm"]
