"""Following one forward pass to bound, in logs, how much each layer's output can move with the input."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from art_s2o.network import Call, Intercept, as_logits, fed
from art_s2o.network.layers import Layer
from art_s2o.spectral import PowerIteration

_POWER_STEPS = 60
_SLOPES = {"silu": 1.1, "gelu": 1.13, "sigmoid": 0.25} | dict.fromkeys(
    "relu relu6 hardtanh tanh flatten view reshape contiguous clone squeeze unsqueeze permute transpose to float "
    "dropout dropout2d".split(),
    1.0,
)
_AVERAGES = {"mean", "avg_pool2d", "adaptive_avg_pool2d"}


class NotApplicable(Exception):
    """The network or the attack is outside what the bound covers."""


class Growth(NamedTuple):
    """ln P, the bound from input to logits; ln Q, the sum of the bounds up to each layer; each layer's norm."""

    log_product: float
    log_partial_sums: float
    spectral_norms: dict[str, float]


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


class _Follow(Intercept):
    def __init__(self, x: Tensor, layers: Mapping[str, Layer]) -> None:
        self.bounds = {id(x): (x, 0.0)}  # holding each tensor keeps its id unique
        self.layers = {id(layer.weight): (name, layer) for name, layer in layers.items()}
        self.partial: list[float] = []
        self.norms: dict[str, float] = {}

    def _gain(self, name: str, call: Call) -> float:
        x, values = call.args[0], [*call.args, *call.kwargs.values()]
        if name in ("conv2d", "linear"):
            if id(values[1]) not in self.layers or self.layers[id(values[1])][0] in self.norms:
                raise NotApplicable("a weight is computed on the fly or used twice")
            label, layer = self.layers[id(values[1])]
            self.norms[label] = float(PowerIteration(layer, x.shape[1:])(_POWER_STEPS)[0])
            return self.norms[label]
        if name == "batch_norm" and values[1] is not None:
            weight, scale = call.argument(3, "weight"), (values[2] + call.argument(7, "eps", 1e-5)).rsqrt()
            return float((scale if weight is None else scale * weight).abs().max())
        if name in ("mul", "div"):
            factor = torch.as_tensor(values[1]).abs()
            return float(factor.max() if name == "mul" else 1 / factor.min())
        if name in _AVERAGES:  # rows sum to one, so the norm is at most the root of the largest column sum
            with torch.enable_grad():
                probe = torch.zeros_like(x, requires_grad=True)
                total = call._replace(args=(probe, *call.args[1:])).run().sum()
                return math.sqrt(torch.autograd.grad(total, probe)[0].max())
        if name == "max_pool2d":  # by how many windows overlap
            kernel, stride = values[1], call.argument(2, "stride") or values[1]
            return math.sqrt(np.prod(np.ceil(np.broadcast_to(kernel, 2) / np.broadcast_to(stride, 2))))
        if name == "leaky_relu":
            return max(1.0, abs(call.argument(1, "negative_slope", 0.01)))
        if name in _SLOPES:
            return _SLOPES[name]
        raise NotApplicable(f"the network uses {name}, for which there is no Lipschitz bound here")

    def handle(self, call: Call) -> object:
        name, args, kwargs = call.name.strip("_"), call.args, call.kwargs
        incoming = [self.bounds[id(leaf)][1] for leaf in tree_leaves((args, kwargs)) if id(leaf) in self.bounds]
        result = call.run()
        if not (incoming and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))):
            return result
        if name in ("add", "sub", "cat") and "alpha" not in kwargs:
            bound = float(np.logaddexp.reduce(incoming))
        elif len(incoming) > 1 or not args or id(args[0]) not in self.bounds:
            raise NotApplicable(f"the network combines two signals by {name}, as attention and gating do")
        else:
            bound = incoming[0] + _log(self._gain(name, call))
        if name in ("conv2d", "linear"):
            self.partial.append(bound)
        self.bounds[id(result)] = result, bound
        return result


def growth(model: nn.Module, layers: Mapping[str, Layer], x: Tensor) -> Growth:
    """Bounds multiply along a path and add where paths join, so a residual block gives 1 + its branch."""
    x = fed(model, x[:1])
    with torch.no_grad(), _Follow(x, layers) as follow:
        logits = as_logits(model(x))
    if id(logits) not in follow.bounds or not all(follow.norms.values()):
        raise NotApplicable("a layer is zero, or the logits do not follow from the input by torch operations")
    return Growth(follow.bounds[id(logits)][1], float(np.logaddexp.reduce(follow.partial)), follow.norms)
