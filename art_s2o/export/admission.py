"""RobustBench admits a model only with non-zero gradients, a deterministic forward pass and no inner optimisation.

AutoAttack overstates the robustness of any other, so such a model gets no figure.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.evaluation import Report
from art_s2o.export.source import Source
from art_s2o.network import frozen
from art_s2o.randomness import seeded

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
    "Square broke": "Square beats the gradient attacks, a sign of masked gradients",
}


class _WatchForGradients(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return func(*args, **(kwargs or {}))


def _probed(source: Source) -> list[str]:
    x = source.probe()
    with frozen(source.model), seeded(0):
        with _WatchForGradients() as watch:
            logits = source.logits(x)
        gradient = input_gradient(source.logits, margin, x, logits.argmax(1))[0]
        checks = {_INNER: watch.seen, _ZERO: not gradient.nan_to_num(0, 0, 0).any()}
    return [reason for reason, found in checks.items() if found]


def objections(source: Source, report: Report | None) -> list[str]:
    """What rules the model out, by a probe and by the warnings of a ``report`` on it."""
    warnings = " ".join(report.warnings if report else [])
    return list(dict.fromkeys(_probed(source) + [reason for words, reason in _SIGNS.items() if words in warnings]))
