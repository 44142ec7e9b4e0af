"""A quicker way to run a frozen model: channels-last input, and BatchNorm folded into the layer before it."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn

from art_s2o.network.modes import supernets
from art_s2o.network.wrappers import Forward, as_logits, twin
from art_s2o.randomness import seeded

_FOLDABLE = {(nn.Conv2d, nn.BatchNorm2d), (nn.Conv1d, nn.BatchNorm1d), (nn.Linear, nn.BatchNorm1d)}


class _Scaled(nn.Module):
    """A BatchNorm in eval mode as a scale and a shift, whose backward pass is one product."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.sources = (norm,)

    @torch.no_grad()
    def refresh(self) -> None:
        self.scale, self.shift = (term[:, None, None] for term in scale_and_shift(*self.sources))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype), x, self.scale.to(x.dtype))


class _Folded(nn.Module):
    """A layer and the BatchNorm after it as one layer, whose weights are recomputed in place on request."""

    def __init__(self, layer: nn.Conv2d, norm: nn.BatchNorm2d, channels_last: bool) -> None:
        super().__init__()
        self.sources = (layer, norm)
        self.layer = copy.deepcopy(layer)
        self.layer.bias = nn.Parameter(layer.weight.new_empty(len(layer.weight)))
        self.layer.requires_grad_(False).zero_grad()
        if channels_last and layer.weight.ndim == 4:
            self.layer.weight.data = self.layer.weight.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def refresh(self) -> None:
        layer, norm = self.sources
        assert self.layer.bias is not None
        scale, shift = scale_and_shift(norm)
        torch.mul(layer.weight, scale.reshape(-1, *[1] * (layer.weight.ndim - 1)), out=self.layer.weight)
        self.layer.bias.copy_(shift if layer.bias is None else shift + scale * layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


def scale_and_shift(norm: nn.modules.batchnorm._BatchNorm) -> tuple[Tensor, Tensor]:
    """What a BatchNorm does to each channel in eval mode."""
    assert norm.running_var is not None
    assert norm.running_mean is not None
    scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    return scale, (0 if norm.bias is None else norm.bias) - scale * norm.running_mean


def _fold(model: nn.Module, channels_last: bool) -> tuple[nn.Module, list[_Folded | _Scaled]]:
    # Tracing runs the user's forward, which may store things on its module: trace a twin that shares the tensors.
    traced, folded = fx.symbolic_trace(twin(model)), list[_Folded | _Scaled]()
    modules: dict[Any, Any] = dict(traced.named_modules())
    for node in list(traced.graph.nodes):
        norm = modules[node.target] if node.op == "call_module" and node.args else None
        if norm is None or not getattr(norm, "track_running_stats", False):
            continue
        source, name = node.args[0], f"folded_{len(folded)}"
        layer: Any = modules.get(source.target) if source.op == "call_module" and len(source.users) == 1 else None
        if (type(layer), type(norm)) in _FOLDABLE:
            folded.append(_Folded(layer, norm, channels_last))
            traced.add_module(name, folded[-1])
            source.target = name
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)
        elif type(norm) is nn.BatchNorm2d:
            folded.append(_Scaled(norm))
            traced.add_module(name, folded[-1])
            node.target = name
    traced.recompile()
    return traced, folded


def _response(forward: Forward, x: Tensor) -> list[Tensor]:
    x = x.clone().requires_grad_()
    logits = forward(x)
    if not logits.requires_grad:
        return [logits]
    weights = torch.linspace(-1, 2, logits.shape[1], device=x.device).expand_as(logits).to(logits.dtype)
    return [logits.detach(), *torch.autograd.grad(logits, x, weights, materialize_grads=True)]


class Prepared:
    """Logits of ``model``, by each shortcut that gives its plain logits and input gradients on ``example``.

    Create and call it inside ``frozen(model)``, and call :meth:`refresh` after the weights change. The model itself
    is never altered.
    """

    def __init__(self, model: nn.Module, example: Tensor, *, channels_last: bool = True, fold: bool = True) -> None:
        self._module = model
        self._folded: list[_Folded | _Scaled] = []
        self.channels_last = False
        channels_last &= example.ndim == 4 and any(isinstance(module, nn.Conv2d) for module in model.modules())
        fold &= any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())
        fold &= not any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in model.modules())
        fold &= not supernets(model)
        if not (channels_last or fold):
            return
        with seeded(0):
            example = example[:2].contiguous()
            plain = _response(self, example)
            if channels_last:
                self.channels_last = True
                self.channels_last = self._agrees(example, plain)
            if fold:
                try:
                    self._module, self._folded = _fold(model, self.channels_last)
                except Exception:  # tracing fails in as many ways as there are models
                    return
                self.refresh()
                if not (self._folded and self._agrees(example, plain)):
                    self._module, self._folded = model, []

    def _agrees(self, example: Tensor, plain: list[Tensor]) -> bool:
        try:
            response = _response(self, example)
        except Exception:  # such as .view on a channels-last tensor
            return False
        # A ReLU that rounding tips over moves the gradient far more than it moves the logits.
        return len(response) == len(plain) and all(
            ours.shape == theirs.shape and (ours - theirs).norm() <= tolerance * theirs.norm()
            for ours, theirs, tolerance in zip(response, plain, (2e-3, 5e-2), strict=False)
        )

    @property
    def folds(self) -> int:
        return len(self._folded)

    def refresh(self) -> None:
        for layer in self._folded:
            layer.refresh()

    def arrange(self, x: Tensor) -> Tensor:
        """``x`` in the memory layout that the model runs fastest on."""
        return x.to(memory_format=torch.channels_last) if self.channels_last else x.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        return as_logits(self._module(self.arrange(x)))
