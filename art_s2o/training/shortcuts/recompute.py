"""Half the activation memory of a training pass, for one more cheap pass over each activation.

This is the one place that reads autograd's nodes, and :func:`can_recompute` must allow it.
"""

import warnings
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class _Dropped(NamedTuple):
    norm: Any  # BatchNorm's node in the graph, which holds its input and the batch's statistics
    bias: Tensor
    watcher: _Kept  # holds no memory, and shares the dropped tensor's count of changes in place


def _pack(tensor: Tensor) -> _Kept | _Dropped:
    node = tensor.grad_fn
    norm: Any = node.next_functions[0][0] if node is not None and node.name() == "ReluBackward0" else None
    if norm is not None and norm.name() == "NativeBatchNormBackward0" and norm._saved_training:
        bias = getattr(norm.next_functions[2][0], "variable", None)
        if bias is not None:
            watcher = tensor.detach()
            watcher.data = tensor.new_empty(0)
            return _Dropped(norm, bias, _Kept(watcher, tensor._version))
    return _Kept(tensor.detach(), tensor._version)


@torch.no_grad()
def _unpack(saved: _Kept | _Dropped) -> Tensor:
    if isinstance(saved, _Kept):
        if saved.tensor._version != saved.version:  # autograd leaves this check to the hooks
            raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
        return saved.tensor
    _unpack(saved.watcher)
    norm = saved.norm
    mean, variance = norm._saved_result1, norm._saved_result2.pow(-2)
    outputs = torch.native_batch_norm(norm._saved_input, norm._saved_weight, saved.bias, mean, variance, False, 0, 0)
    return outputs[0].relu_()


def recomputed_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """In this block, the output of a ReLU after a BatchNorm is not kept: the backward pass computes it again."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


@cache
def can_recompute() -> bool:
    """Whether this torch names its nodes and their saved tensors as is assumed above. If not, it warns."""
    x, gradients = torch.arange(8.0).square().reshape(4, 2).requires_grad_(), list[Tensor]()
    with suppress(AttributeError, IndexError, RuntimeError), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        for block in (nullcontext(), recomputed_activations()):
            with block:
                active = nn.BatchNorm1d(2)(x).relu()
                dropped = isinstance(_pack(active), _Dropped)
                gradients += torch.autograd.grad(active.pow(3).sum(), x)
        if dropped and torch.allclose(gradients[0], gradients[1], atol=1e-5):
            return True
    warnings.warn(f"activations cannot be recomputed under torch {torch.__version__}, so they are kept", stacklevel=2)
    return False
