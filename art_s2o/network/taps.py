"""Listening to layers for the length of a block. This is the one place that replaces a module's ``forward``."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn

from art_s2o.network.wrappers import as_output

Calls = list[tuple[str, Tensor]]

_REPLICATE = "_replicate_for_data_parallel"


class Tap:
    """Stands in for one module's ``forward`` and notes its input, or its output.

    A hook would not do: code that ``torch.compile`` made before the hook existed never calls it. A replaced
    ``forward`` is something that compiled code checks for.
    """

    def __init__(self, name: str, module: nn.Module, calls: Calls, output: bool) -> None:
        self.name, self.module, self.calls, self.output = name, module, calls, output
        self.inner = module.forward

    def forward(self, *args: Tensor, **kwargs: Tensor) -> object:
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
            name, parts = same_call[0][0], [as_output(value) for _, value in same_call]
            self._taps[name].calls.append((name, torch.cat([part.to(parts[0].device) for part in parts])))
        self._calls.clear()
        self._made.clear()


@cache
def _check_torch() -> None:
    """Taps rest on two things that torch does not promise."""
    module = nn.Identity()
    vars(module)["forward"] = lambda _: True
    if module(False) is not True or not hasattr(module, _REPLICATE):
        raise RuntimeError(f"art_s2o cannot listen to layers under torch {torch.__version__}; upgrade art_s2o")


@contextmanager
def listening(taps: Mapping[str, Tap]) -> Iterator[None]:
    """Put the taps in place. Nothing stays on the model afterwards, so it can be copied, averaged and saved."""
    _check_torch()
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


@contextmanager
def inputs_of(layers: Mapping[str, nn.Module]) -> Iterator[Calls]:
    """A list that receives the name and the input of each call of these layers."""
    calls = Calls()
    with listening({name: Tap(name, layer, calls, output=False) for name, layer in layers.items()}):
        yield calls
