"""Finding a classifier's head, and listening to layers for the length of a block."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.network.ensemble import Ensemble
from art_s2o.network.wrappers import as_logits, split_normalization

Calls = list[tuple[str, Any]]

_REPLICATE = "_replicate_for_data_parallel"


def weight_layers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}


def named_layers(model: nn.Module, names: Sequence[str]) -> dict[str, nn.Linear | nn.Conv2d]:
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


class Tap:
    """Stands in for one module's ``forward`` and notes its input, or its output.

    A hook would not do: code that ``torch.compile`` made before the hook existed never calls it. A replaced
    ``forward`` is something that compiled code checks for.
    """

    def __init__(self, name: str, module: nn.Module, calls: Calls, output: bool) -> None:
        self.name, self.module, self.calls, self.output = name, module, calls, output
        self.inner = module.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self.inner(*args, **kwargs)
        self.calls.append((self.name, result if self.output else (*args, *kwargs.values())[0]))
        return result


class _Replicas:
    """``nn.DataParallel`` copies a module's attributes, and with them a tap that would call the first GPU's module.

    Here each replica gets a tap of its own, and what the replicas note in one pass is joined into one call.
    """

    def __init__(self, taps: Mapping[str, Tap]) -> None:
        self._taps, self._made = taps, Counter[str]()
        self._calls: dict[int, Calls] = defaultdict(list)

    def make(self, tap: Tap) -> nn.Module:
        if any(self._calls.values()):
            self.join()
        replica = type(tap.module)._replicate_for_data_parallel(tap.module)
        del vars(replica)["forward"], vars(replica)[_REPLICATE]
        vars(replica)["forward"] = Tap(tap.name, replica, self._calls[self._made[tap.name]], tap.output).forward
        self._made[tap.name] += 1
        return replica

    def join(self) -> None:
        for same_call in zip(*filter(None, self._calls.values()), strict=True):
            name, parts = same_call[0][0], [as_logits(value) for _, value in same_call]
            self._taps[name].calls.append((name, torch.cat([part.to(parts[0].device) for part in parts])))
        self._calls.clear()
        self._made.clear()


@contextmanager
def listening(taps: Mapping[str, Tap]) -> Iterator[None]:
    """Put the taps in place. Nothing stays on the model afterwards, so it can be copied, averaged and saved."""
    own, replicas = {name: vars(tap.module).get("forward") for name, tap in taps.items()}, _Replicas(taps)
    try:
        for tap in taps.values():
            vars(tap.module).update({"forward": tap.forward, _REPLICATE: partial(replicas.make, tap)})
        yield
        replicas.join()
    finally:
        for name, tap in taps.items():
            for attribute in ("forward", _REPLICATE):
                vars(tap.module).pop(attribute, None)
            if own[name] is not None:
                vars(tap.module)["forward"] = own[name]


@torch.no_grad()
def layer_inputs(model: nn.Module, x: Tensor) -> dict[str, tuple[nn.Linear | nn.Conv2d, torch.Size]]:
    """The weight layers that a forward pass calls, in order, with their inputs' shapes. It needs eval mode."""
    layers, calls = weight_layers(split_normalization(model)[0]), Calls()
    with listening({name: Tap(name, layer, calls, output=False) for name, layer in layers.items()}):
        model(x[:2])
    return {name: (layers[name], inputs.shape[1:]) for name, inputs in calls}


def called_layers(model: nn.Module, x: Tensor) -> dict[str, nn.Linear | nn.Conv2d]:
    """Those layers alone: the head is last."""
    return {name: layer for name, (layer, _) in layer_inputs(model, x).items()}
