"""RobustBench admits a model only with non-zero gradients, a deterministic forward pass and no inner optimisation.

AutoAttack overstates the robustness of any other, so such a model gets no figure.
"""

import torch
from torch import Tensor

from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.evaluation import Report
from art_s2o.export.original import Original
from art_s2o.network import Call, Intercept, frozen
from art_s2o.support.randomness import seeded

_ZERO, _RANDOM = "its input gradient is zero", "its forward pass is random"
_INNER = "its forward pass takes gradients"
_PROBABILITIES = "it returns probabilities in place of logits"
_SIGNS = {  # words in pyautoattack's warnings and in ours
    "with zero gradient": _ZERO,
    "gradients are zero": _ZERO,
    "randomized defense": _RANDOM,
    "output is random": _RANDOM,
    "dynamic defense": _INNER,
    "probability distribution": _PROBABILITIES,
    "returns probabilities": _PROBABILITIES,
    "Square Attack has decreased": "Square beats the gradient attacks, a sign of masked gradients",
    "takes gradients": _INNER,
    "Square broke": "Square beats the gradient attacks, a sign of masked gradients",
}


class _WatchForGradients(Intercept):
    seen = False

    def handle(self, call: Call) -> object:
        self.seen |= call.function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return call.run()


def _probed(original: Original) -> list[str]:
    x = original.probe()
    with frozen(original.model), seeded(0):
        with _WatchForGradients() as watch:
            logits = original.logits(x)
        gradient = input_gradient(original.logits, margin, x, logits.argmax(1))[0]
        checks = {_INNER: watch.seen, _ZERO: not gradient.nan_to_num(0, 0, 0).any()}
    return [reason for reason, found in checks.items() if found]


def objections(original: Original, report: Report | None) -> list[str]:
    """What rules the model out, by a probe and by the warnings of a ``report`` on it."""
    warnings = " ".join(report.warnings if report else [])
    found = _probed(original) + [reason for words, reason in _SIGNS.items() if words in warnings]
    return list(dict.fromkeys(found + ["its evaluation is unreliable"] * bool(report and report.unreliable)))
