"""How robust a model is. No attack is trusted: every example is checked again on the user's own model."""

from art_s2o.evaluation.evaluate import evaluate
from art_s2o.evaluation.report import Report
from art_s2o.evaluation.transfer import TransferTable, transfer

__all__ = ["Report", "TransferTable", "evaluate", "transfer"]
