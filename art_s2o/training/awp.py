"""Adversarial weight perturbation (Wu et al., 2020), without a second copy of the model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from art_s2o import distributed
from art_s2o.network import frozen_statistics


@contextmanager
def perturbed_weights(model: nn.Module, losses: Iterable[Tensor], gamma: float) -> Iterator[None]:
    """For one block, add v = gamma |W| g / |g| to each weight of two or more dimensions.

    g is the gradient of the sum of ``losses``, over all ranks. They are computed as they are drawn, with BatchNorm's
    running statistics held still.
    """
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad and weight.ndim > 1]
    shifts: list[Tensor] = []
    with frozen_statistics(model):
        for loss in losses:
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            shifts = list(torch._foreach_add(gradients, shifts)) if shifts else [g.clone() for g in gradients]
    distributed.add_up(shifts)
    with torch.no_grad():
        scales = gamma * torch.stack(torch._foreach_norm(weights)) / (torch.stack(torch._foreach_norm(shifts)) + 1e-20)
        torch._foreach_mul_(shifts, list(scales.unbind()))
        torch._foreach_add_(weights, shifts)
    try:
        yield
    finally:
        with torch.no_grad():
            torch._foreach_sub_(weights, shifts)
