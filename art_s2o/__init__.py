"""Train adversarially robust classifiers with S²O, measure their robustness and export them to RobustBench."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from art_s2o.evaluation import Report, evaluate_ensemble
    from art_s2o.evaluation.evaluate import evaluate
    from art_s2o.evaluation.transfer import transfer
    from art_s2o.export import export_robustbench, export_timm
    from art_s2o.network import Ensemble
    from art_s2o.runs.folder import load_model
    from art_s2o.s2o import S2OCriterion, S2ORegularizer
    from art_s2o.statistics import weight_statistics
    from art_s2o.trainer import AdversarialTrainerS2O

__all__ = [
    "AdversarialTrainerS2O",
    "Ensemble",
    "Report",
    "S2OCriterion",
    "S2ORegularizer",
    "evaluate",
    "evaluate_ensemble",
    "export_robustbench",
    "export_timm",
    "load_model",
    "transfer",
    "weight_statistics",
]

_HOMES = {
    "AdversarialTrainerS2O": "trainer",
    "Ensemble": "network",
    "Report": "evaluation",
    "S2OCriterion": "s2o",
    "S2ORegularizer": "s2o",
    "evaluate": "evaluation",
    "evaluate_ensemble": "evaluation",
    "export_robustbench": "export",
    "export_timm": "export",
    "load_model": "runs.folder",
    "transfer": "evaluation",
    "weight_statistics": "statistics",
}


def __getattr__(name: str) -> Any:
    """Load torch, ART and timm only when a name that needs them is first used."""
    if name not in _HOMES:
        raise AttributeError(f"module 'art_s2o' has no attribute {name!r}")
    return getattr(import_module(f"art_s2o.{_HOMES[name]}"), name)
