"""Several networks as one classifier, and getting at each of them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from art_s2o.network.wrappers import as_logits, twin


class Ensemble(nn.Module):
    """The logarithm of the members' mean softmax. Training gives each member its own attack and loss."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members or len(set(self.members)) < len(self.members):
            raise ValueError("an ensemble needs one member or more, each a network of its own")

    def forward(self, x: Tensor) -> Tensor:
        outputs = [member(x) for member in self.members]
        for index, output in enumerate(outputs):  # exports carry this class alone, so it calls nothing of ours
            if not isinstance(output, Tensor | torch.fx.Proxy):
                outputs[index] = output["logits"] if isinstance(output, dict) else output.logits
        return torch.stack(outputs).float().log_softmax(2).logsumexp(0) - math.log(len(outputs))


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
