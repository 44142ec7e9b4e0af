"""Spectral clipping, after FastClip (Ebrahimpour-Boroojeny et al., 2024)."""

import torch
from torch import Tensor, nn

from art_s2o.spectral.power import PowerIteration, Tracker, linear_part
from art_s2o.support.group import WORLD, Group
from art_s2o.support.randomness import reseed, seeded

_VALUES = 8
_STEPS = 4


class SpectralClipping(Tracker):
    """Each call lowers the top singular values of every trainable convolution and dense layer towards ``limit``.

    With e_i the excess of singular value i and D the gradient of sum(e_i^2) / 2, the step is
    W -= D sum(e_i^2) / |D|^2. It projects W onto a half-space that holds all weights within the limit, so it never
    overshoots, and in a dense layer it sets those values exactly. The limit is soft: it is no Lipschitz guarantee.

    Args:
        example: A batch of input, which gives each convolution's input shape.
        limit: The largest singular value to leave.
        group: The processes that keep equal weights; all of ``torch.distributed`` if not given.
    """

    def __init__(self, model: nn.Module, example: Tensor, limit: float = 1.0, group: Group = WORLD) -> None:
        if not limit > 0:
            raise ValueError(f"the spectral limit must be above zero, not {limit}")
        super().__init__(model, example, _VALUES)
        self.limit, self._group = limit, group
        self.iterations = [i for i in self.iterations if i.layer.weight.requires_grad]
        if not all(iteration.layer.weight.is_leaf for iteration in self.iterations):
            raise ValueError("spectral clipping cannot change a weight that is computed, as under weight_norm")

    def _clip(self, iteration: PowerIteration) -> None:
        weight = iteration.layer.weight
        with torch.enable_grad():
            values = linear_part(iteration.layer, iteration.vectors).flatten(1).norm(dim=1)
            excess = (values - self.limit).relu().square().sum()
            slope = torch.autograd.grad(excess / 2, weight)[0].to(excess.dtype)
        with torch.no_grad():
            weight -= slope * (excess / slope.square().sum().clamp_min(1e-30))

    def __call__(self, seed: int = 0) -> None:
        """``seed``, such as the number of the update, varies the noise in the search for the top values."""
        with seeded():
            reseed(seed)
            for iteration in self.iterations:
                iteration.stir()
                iteration.advance(_STEPS)
                iteration.align()
                self._clip(iteration)
        self._group.copy_from_first([iteration.layer.weight for iteration in self.iterations])
