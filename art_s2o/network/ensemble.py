"""Getting at the members of an ensemble."""

from torch import nn

from art_s2o.network.portable import Ensemble
from art_s2o.network.wrappers import twin


def find_ensemble(model: nn.Module) -> Ensemble | None:
    return next((module for module in model.modules() if isinstance(module, Ensemble)), None)


def members_of(model: nn.Module) -> list[nn.Module]:
    """Each member behind the ensemble's preprocessing. A model that is no ensemble is its own only member."""
    ensemble = find_ensemble(model)
    return [model] if ensemble is None else [twin(model, {ensemble: member}) for member in ensemble.members]
