"""``torch.compile`` that steps aside, and says why, where it cannot run."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from art_s2o.network.prepared import first_line


class Compiled:
    """A function compiled for fixed shapes, with CUDA graphs if ``graphs`` is set.

    Attributes:
        off: Why the plain function runs in its place, if it does.
    """

    def __init__(self, function: Callable[..., object], name: str, off: str | None, graphs: bool) -> None:
        self.plain, self.name, self.off, self.graphs = function, name, off, graphs
        self._compiled: Callable[..., object] | None = None

    @property
    def active(self) -> bool:
        return self.off is None

    def give_up(self, reason: str) -> None:
        self.off = reason
        warnings.warn(f"the {self.name} runs uncompiled: {reason}", stacklevel=2)

    def __call__(self, *args: object) -> Any:
        if not self.active:
            return self.plain(*args)
        try:
            result = self._run(*args)
        except Exception as error:  # of the tracer, the kernels' compiler or a graph's capture
            reason = first_line(error)
        else:  # the next replay of a graph overwrites its outputs
            return tree_map_only(Tensor, torch.clone, result) if self.graphs else result
        result = self.plain(*args)  # a fault of the model itself is raised here
        self.give_up(reason)
        return result

    def _run(self, *args: object) -> object:
        if self._compiled is None:
            self._compiled = torch.compile(self.plain, dynamic=False, mode="reduce-overhead" if self.graphs else None)
        # All models in a process share the limit. A backward pass that is compiled later would fail outside this call.
        with (
            torch._dynamo.config.patch(recompile_limit=64),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            return self._compiled(*args)
