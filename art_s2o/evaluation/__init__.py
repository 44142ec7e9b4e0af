"""How robust a model is. No attack is trusted: every example is checked again on the user's own model."""

from art_s2o.evaluation.corruptions import CorruptionReport, evaluate_corruptions
from art_s2o.evaluation.ensemble import evaluate_ensemble
from art_s2o.evaluation.evaluate import evaluate
from art_s2o.evaluation.report import Report
from art_s2o.evaluation.transfer import transfer
from art_s2o.evaluation.transfer_table import TransferTable
from art_s2o.evaluation.verdict import own_logits, verify

__all__ = [
    "CorruptionReport",
    "Report",
    "TransferTable",
    "evaluate",
    "evaluate_corruptions",
    "evaluate_ensemble",
    "own_logits",
    "transfer",
    "verify",
]
