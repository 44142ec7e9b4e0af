"""A quicker way to run a frozen model: channels-last input, and BatchNorm folded into the layer before it."""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from art_s2o.network.modes import supernets
from art_s2o.network.rounded import Rounded
from art_s2o.network.wrappers import Forward, as_logits, fed, logits_of, twin
from art_s2o.support import hardware
from art_s2o.support.randomness import seeded

_FOLDABLE = {(nn.Conv2d, nn.BatchNorm2d), (nn.Conv1d, nn.BatchNorm1d), (nn.Linear, nn.BatchNorm1d)}

CHANNELS_LAST, FOLDING = "channels-last", "folded BatchNorm"
_LEAST_GAIN = 0.9


class _Scaled(nn.Module):
    """A BatchNorm in eval mode as a scale and a shift, whose backward pass is one product."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.sources = (norm,)
        for name, term in zip(("scale", "shift"), scale_and_shift(norm), strict=True):
            self.register_buffer(name, term.detach()[:, None, None].clone())

    @torch.no_grad()
    def refresh(self) -> None:
        for buffer, term in zip((self.scale, self.shift), scale_and_shift(*self.sources), strict=True):
            buffer.copy_(term[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype), x, self.scale.to(x.dtype))


class _Folded(nn.Module):
    """A layer and the BatchNorm after it as one layer, whose weights are recomputed in place on request."""

    def __init__(self, layer: nn.Conv2d, norm: nn.BatchNorm2d, channels_last: bool) -> None:
        super().__init__()
        self.sources = (layer, norm)
        self.layer = twin(layer)
        layout = torch.channels_last if channels_last and layer.weight.ndim == 4 else torch.preserve_format
        self._weight = self.layer.weight = nn.Parameter(torch.empty_like(layer.weight, memory_format=layout), False)
        self._bias = self.layer.bias = nn.Parameter(layer.weight.new_empty(len(layer.weight)), False)

    @torch.no_grad()
    def refresh(self) -> None:
        layer, norm = self.sources
        scale, shift = scale_and_shift(norm)
        torch.mul(layer.weight, scale.reshape(-1, *[1] * (layer.weight.ndim - 1)), out=self._weight)
        self._bias.copy_(shift if layer.bias is None else shift + scale * layer.bias)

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
    for name, module in list(traced.named_modules()):
        if type(module) is nn.Conv2d:
            traced.set_submodule(
                name, Rounded(module, torch.channels_last if channels_last else torch.contiguous_format)
            )
    traced.recompile()
    return traced, folded


def _response(forward: Forward, x: Tensor) -> list[Tensor]:
    x = x.clone().requires_grad_()
    logits = forward(x)
    if not logits.requires_grad:
        return [logits]
    weights = torch.linspace(-1, 2, logits.shape[1], device=x.device).expand_as(logits).to(logits.dtype)
    return [logits.detach(), *torch.autograd.grad(logits, x, weights, materialize_grads=True)]


def first_line(error: BaseException) -> str:
    """Why a shortcut failed, in a few words. Running out of memory is no fault of the shortcut, and is raised."""
    if hardware.out_of_memory(error):
        raise error
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:120]


def _tensors(model: nn.Module) -> list[Tensor]:
    return list(chain(model.parameters(), model.buffers()))


class Prepared:
    """Logits of ``model``, by each shortcut that serves an attack as well as the plain model does on ``example``.

    Create and call it inside ``frozen(model)``, and call :meth:`refresh` after the weights change. The model itself
    is never altered.

    Args:
        exact: The arithmetic is plain float32, so the input gradients themselves have to agree. Under TF32 rounding
            alone moves them by up to a third, and only the loss that a step along them gains is compared.

    Attributes:
        status: Each shortcut that concerns this model, with the reason why it is off, or None if it is on.
    """

    def __init__(
        self, model: nn.Module, example: Tensor, *, channels_last: bool = True, fold: bool = True, exact: bool = False
    ) -> None:
        self._model, self._module, self._exact, self._sources = model, model, exact, _tensors(model)
        self._folded: list[_Folded | _Scaled] = []
        self._rounded: list[Rounded] = []
        self.channels_last = False
        self.status: dict[str, str | None] = {}
        channels_last &= example.ndim == 4 and any(isinstance(module, nn.Conv2d) for module in model.modules())
        fold &= any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())
        if not (channels_last or fold):
            return
        with seeded(0):
            example = example[:2].contiguous()
            plain = _response(self, example)
            if channels_last:
                self.channels_last = True
                self.status[CHANNELS_LAST] = self._objection(example, plain)
                self.channels_last = not self.status[CHANNELS_LAST]
            if fold:
                self.status[FOLDING] = self._try_folding(example, plain)
                if self.status[FOLDING]:
                    self._module, self._folded = model, []

    def _try_folding(self, example: Tensor, plain: list[Tensor]) -> str | None:
        if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in self._model.modules()):
            return "the model has hooks"
        if supernets(self._model):
            return "a supernet changes at every update"
        try:
            self._module, self._folded = _fold(self._model, self.channels_last)
        except Exception as error:  # tracing fails in as many ways as there are models
            return f"the model cannot be traced: {first_line(error)}"
        self._rounded = [module for module in self._module.modules() if isinstance(module, Rounded)]
        self.refresh()
        return self._objection(example, plain) if self._folded else "the model has no plain BatchNorm to fold"

    def _objection(self, example: Tensor, plain: list[Tensor]) -> str | None:
        try:
            response = _response(self, example)
        except Exception as error:  # such as .view on a channels-last tensor
            return f"the model fails with it: {first_line(error)}"
        if [part.shape for part in response] != [part.shape for part in plain]:
            return "it changes the model's output"
        if not (response[0] - plain[0]).float().norm() <= (2e-3 if self._exact else 5e-2) * plain[0].float().norm():
            return "it changes the logits"
        for ours, theirs in zip(response[1:], plain[1:], strict=True):
            # A ReLU that rounding tips over moves the gradient far more than it moves the logits.
            if self._exact and not (ours - theirs).norm() <= 5e-2 * theirs.norm():
                return "it changes the input gradient"
            if not (theirs * ours.sign()).sum() >= _LEAST_GAIN * theirs.abs().sum():
                return "it weakens the attack"
        return None

    def still_serves(self, model: nn.Module, example: Tensor) -> bool:
        """Whether this stands for ``model`` as it is now. Code that was compiled for it can then be kept."""
        if model is not self._model or list(map(id, _tensors(model))) != list(map(id, self._sources)):
            return False
        self.refresh()
        with seeded(0):
            example = example[:2].contiguous()
            return not (self._folded and self._objection(example, _response(partial(logits_of, model), example)))

    @property
    def folds(self) -> int:
        return len(self._folded)

    def refresh(self) -> None:
        for layer in (*self._folded, *self._rounded):
            layer.refresh()

    def arrange(self, x: Tensor) -> Tensor:
        """``x`` in the memory layout that the model runs fastest on."""
        return x.to(memory_format=torch.channels_last) if self.channels_last else x.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        return as_logits(self._module(fed(self._model, self.arrange(x))))
