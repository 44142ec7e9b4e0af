"""Getting at the members of an ensemble."""

import torch
from torch import Tensor, nn

from art_s2o.network.portable import Ensemble
from art_s2o.network.wrappers import as_logits, twin


class _MeanLogits(Ensemble):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([as_logits(member(x)) for member in self.members]).mean(0)


def find_ensemble(model: nn.Module) -> Ensemble | None:
    return next((module for module in model.modules() if isinstance(module, Ensemble)), None)


def members_of(model: nn.Module) -> list[nn.Module]:
    """Each member behind the ensemble's preprocessing. A model that is no ensemble is its own only member."""
    ensemble = find_ensemble(model)
    return [model] if ensemble is None else [twin(model, {ensemble: member}) for member in ensemble.members]


def mean_logits(model: nn.Module) -> nn.Module | None:
    """An ensemble that averages logits. A confident member's softmax is flat, and hides that member's gradient."""
    ensemble = find_ensemble(model)
    return None if ensemble is None else twin(model, {ensemble: _MeanLogits(ensemble.members)})
