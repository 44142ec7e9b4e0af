"""Finding a classifier's weight layers and its head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from art_s2o.network.portable import Enlarged, Ensemble
from art_s2o.network.taps import inputs_of
from art_s2o.network.wrappers import fed, split_normalization

Layer = nn.Linear | nn.Conv2d


def weight_layers(model: nn.Module) -> dict[str, Layer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Layer)}


def named_layers(model: nn.Module, names: Sequence[str]) -> dict[str, Layer]:
    layers = weight_layers(model)
    if unknown := [name for name in names if name not in layers]:
        raise ValueError(
            f"{unknown[0]!r} is not a Linear or Conv2d layer of this model; the last are {', '.join(list(layers)[-8:])}"
        )
    return {name: layers[name] for name in names}


def declared_heads(model: nn.Module) -> list[str]:
    """The head's layers (two in a distilled model), or none if only a forward pass can tell which runs last."""
    layers = weight_layers(model)
    if isinstance(model, Ensemble):
        heads = []
        for member in model.members:
            net = split_normalization(member)[0]
            if not (names := declared_heads(net)):
                raise ValueError(
                    f"the head of the member {type(net).__name__} is unclear; name each member's in layers"
                )
            heads += [net.get_submodule(name) for name in names]
        return [name for name, layer in layers.items() if layer in heads]
    if isinstance(model, Enlarged):
        return [f"net.{name}" for name in declared_heads(model.net)]
    if hasattr(model, "get_classifier"):
        classifier = model.get_classifier()  # type: ignore[operator]
        parts = classifier if isinstance(classifier, tuple | list) else [classifier]
        inside = [layer for part in parts for layer in weight_layers(part).values()]
        layers = {n: m for n, m in layers.items() if m in inside and len(m.weight) == len(inside[-1].weight)}
        if layers:
            return list(layers)
    if not layers:
        raise ValueError("the model has no Linear or Conv2d head (num_classes=0?); add one or name a layer")
    name, module = list(layers)[-1], model
    for part in name.split(".") if name else []:
        if not isinstance(module, nn.Sequential):
            return []
        module = module.get_submodule(part)
    return [name]


@torch.no_grad()
def layer_inputs(model: nn.Module, x: Tensor) -> dict[str, tuple[Layer, torch.Size]]:
    """The weight layers that a forward pass calls, in order, with their inputs' shapes. It needs eval mode."""
    layers = weight_layers(split_normalization(model)[0])
    with inputs_of(layers) as calls:
        model(fed(model, x[:2]))
    return {name: (layers[name], inputs.shape[1:]) for name, inputs in calls}


def called_layers(model: nn.Module, x: Tensor) -> dict[str, Layer]:
    """Those layers alone: the head is last."""
    return {name: layer for name, (layer, _) in layer_inputs(model, x).items()}
