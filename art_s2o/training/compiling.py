"""``torch.compile`` that proves itself on its first call, and steps aside if it cannot."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Compiled:
    """A function compiled for fixed shapes, with CUDA graphs on a GPU if ``graphs`` is set.

    Args:
        agrees: Given the first call's arguments, compiled result and plain result, tells whether to trust the
            compiled one. Pass it only for a function that is safe to call twice.
    """

    def __init__(
        self, function: Callable[..., Any], agrees: Callable[..., bool] | None, name: str, graphs: bool = True
    ) -> None:
        self._plain, self._agrees, self._name, self._graphs = function, agrees, name, graphs
        self._compiled: Callable[..., Any] | None = None
        self.active = True

    def give_up(self, reason: str) -> None:
        self.active = False
        warnings.warn(f"the {self._name} runs uncompiled: {reason}", stacklevel=2)

    def __call__(self, *args: Any) -> Any:
        if not self.active:
            return self._plain(*args)
        first = self._compiled is None
        if self._compiled is None:
            self._graphs &= any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in tree_leaves(args))
            self._compiled = torch.compile(self._plain, dynamic=False, mode="reduce-overhead" if self._graphs else None)
        try:
            with torch._dynamo.config.patch(recompile_limit=64):  # the limit is shared by all models in a process
                result = self._compiled(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.give_up(str(error).strip().partition("\n")[0])
            return self._plain(*args)
        if self._graphs:  # the next replay of a graph overwrites its outputs
            result = tree_map_only(Tensor, torch.clone, result)
        if first and self._agrees is not None:
            with torch.random.fork_rng(devices=[torch.cuda.current_device()] if self._graphs else []):
                plain = self._plain(*args)
            if not self._agrees(args, result, plain):
                self.give_up("compiled, it gives another result")
                return plain
        return result
