import torch
from helpers import Wrapped
from torch import nn

from art_s2o import evaluate, transfer
from art_s2o.data.samples import Samples
from art_s2o.evaluation.verdict import verify
from art_s2o.threat import ThreatModel
from art_s2o.training import validation


def test_an_example_counts_only_within_budget_and_range():
    x = torch.tensor([[0.55, 0.5]] * 4 + [[0.05, 0.0]])
    examples = torch.tensor([[0.5, 0.55], [0.54, 0.5], [0.3, 0.5], [torch.nan, 0.5], [-0.01, 0.0]])
    verdict = verify(nn.Identity(), ThreatModel(0.1), x, torch.zeros(5, dtype=torch.long), examples)
    assert verdict.allowed.tolist() == [True, True, False, False, False]
    assert verdict.fooled.tolist() == [True, False, False, False, False]


def test_evaluation_validation_and_transfer_agree_that_nan_is_wrong(trained):
    model, x, y = trained
    broken, y = Wrapped(model, after=lambda logits: logits * torch.nan), 0 * y
    assert evaluate(broken, x, y, eps=0.01, attacks="fgsm").clean_accuracy == 0
    assert validation.accuracies(broken, Samples(x, y), ThreatModel(0.01), 1, 64) == (0, 0)
    assert transfer({"a": model}, x, y, targets={"b": broken}, eps=0.01).accuracy == {"a": {"b": 0}}
