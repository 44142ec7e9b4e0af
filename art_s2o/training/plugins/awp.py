"""Adversarial weight perturbation (Wu et al., 2020), without a second copy of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from art_s2o.network import frozen_statistics
from art_s2o.training.plugin import Plugin, Step
from art_s2o.training.settings import AWPSettings


class AWP(Plugin):
    """The gradient is taken at W + gamma |W| g / |g|, for each weight of two or more dimensions.

    g is the gradient of the objective alone, over all ranks, with BatchNorm's running statistics held still.
    """

    Settings = AWPSettings

    @property
    def active(self) -> bool:
        return self.settings.awp

    def _shifts(self, step: Step, weights: list[Tensor]) -> list[Tensor]:
        context, shifts = self.context, list[Tensor]()
        with frozen_statistics(context.model):
            for batch in step.batches:
                fit, consistency = context.objective(replace(batch))
                gradients = torch.autograd.grad(batch.share * (fit + consistency), weights, materialize_grads=True)
                shifts = list(torch._foreach_add(gradients, shifts)) if shifts else [g.clone() for g in gradients]
        context.group.add_up(shifts)
        gamma = context.objective.awp_gamma if self.settings.awp_gamma is None else self.settings.awp_gamma
        with torch.no_grad():
            sizes, lengths = (torch.stack(torch._foreach_norm(part)) for part in (weights, shifts))
            torch._foreach_mul_(shifts, list((gamma * sizes / (lengths + 1e-20)).unbind()))
        return shifts

    @contextmanager
    def around_gradients(self, step: Step) -> Iterator[None]:
        if step.epochs_done <= self.settings.awp_warmup:
            yield
            return
        weights: list[Tensor] = [w for w in self.context.model.parameters() if w.requires_grad and w.ndim > 1]
        shifts = self._shifts(step, weights)
        torch._foreach_add_([weight.detach() for weight in weights], shifts)
        try:
            yield
        finally:
            torch._foreach_sub_([weight.detach() for weight in weights], shifts)
