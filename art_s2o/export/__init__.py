"""A trained model as a RobustBench submission or a timm folder. Each export is loaded back and compared."""

from art_s2o.export.formats.robustbench import Submission, export_robustbench
from art_s2o.export.formats.timm import export_timm
from art_s2o.export.order import Order, Written

__all__ = ["Order", "Submission", "Written", "export_robustbench", "export_timm"]
