"""Adversarial training with S²O as one loss, for a loop that another package runs, such as Lightning's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.attacks import PGD
from art_s2o.data.arrays import hard
from art_s2o.network import frozen, logits_of, unwrap
from art_s2o.s2o import S2ORegularizer
from art_s2o.threat import as_floats


class AdversarialLoss(nn.Module):
    """``loss(model, x, y)`` is cross-entropy on the attack's examples, with S²O. Its ``state_dict`` has S²O's state.

    Args:
        model: It is no part of this module, so a checkpoint holds its weights once.
        attack: One of :mod:`art_s2o.attacks`.
        mean: What the loader subtracted from the pixels, if it did. The attack's eps stays in pixel units.
        std: What it divided by.
        **options: Those of :class:`art_s2o.S2ORegularizer`.
    """

    def __init__(
        self,
        model: nn.Module,
        attack: PGD | None,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if (mean is None) != (std is None):
            raise ValueError("give mean and std together")
        self.s2o, self.attack, self._checked = S2ORegularizer(model, **options), attack, mean is not None
        self._statistics = None if mean is None else torch.from_numpy(as_floats([mean, std]))[..., None, None]

    def examples(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Like ``x``, in its units. It works under ``inference_mode`` and autocast."""
        if self.attack is None:
            return x
        with frozen(model := unwrap(model)):
            given, y, threat = x.float().clone(), hard(y).long().clone(), self.attack.threat
            if not self._checked:  # once, since it waits for the device
                threat.check(given)
            threat.check_rows(x, len(x))
            self._checked = True
            if self._statistics is None:
                return self.attack.run(lambda point: logits_of(model, point), given, y).to(x.dtype)
            mean, std = self._statistics = self._statistics.to(x.device)
            # Random erasing fills in values that are no pixels: attack the nearest image, and carry its change over.
            pixels = (given * std + mean).clamp(*threat.bounds_on(x.device))

            def restore(point: Tensor) -> Tensor:
                return (given + (point - pixels) / std).to(x.dtype)

            return restore(self.attack.run(lambda point: logits_of(model, restore(point)), pixels, y))

    def forward(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        x = self.examples(model, x, y)
        if not torch.is_grad_enabled():
            return nn.functional.cross_entropy(logits_of(model, x).float(), y)
        with self.s2o.record():
            logits = logits_of(model, x).float()
        return self.s2o(nn.functional.cross_entropy(logits, y), y)

    def get_extra_state(self) -> dict[str, Tensor]:
        return self.s2o.state_dict()

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.s2o.load_state_dict(state)
