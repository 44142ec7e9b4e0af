"""Following a forward pass to the network inside a defence: what enters its first layer, and what leaves its head."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from art_s2o.network import Call, Intercept, as_logits, fed

_STAIRS = {"round", "floor", "ceil", "trunc", "sign"}
_LAYERS = {"conv1d", "conv2d", "conv3d", "linear", "matmul", "addmm", "mm"}
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class _Enough(Exception):
    pass


class Inside(Intercept):
    """One pass of ``model`` on ``x``, in which gradients pass through rounding, ``detach`` and ``no_grad``.

    Args:
        straight: All that comes before a first layer passes gradients as the identity would (Athalye et al., 2018).
        first: End the pass where the model first takes a gradient. ``heads`` has what it thought until then.

    Attributes:
        output: What the model returned.
        entries: The input of each first layer. There are several if the model runs several networks, or one often.
        heads: Each network's logits, with a row for each sample, before any softmax, vote or hard label.
        has_stairs: The model rounds something.
        takes_gradients: It does so in its forward pass. Only what follows the last is in ``heads``.
    """

    def __init__(self, model: nn.Module, x: Tensor, classes: int, straight: bool = False, first: bool = False) -> None:
        self.entries, self.heads, self.has_stairs, self.takes_gradients = list[Tensor](), list[Tensor](), False, False
        self._x, self._classes, self._straight, self._graph = x, classes, straight, torch.is_grad_enabled()
        self._features, self._in_turn, self._first = WeakIdKeyDictionary(), False, first
        given = fed(model, (x.detach() if straight else x).contiguous())
        with torch.compiler.set_stance("force_eager"), suppress(_Enough), self:
            self.output = as_logits(model(given)).float()

    @property
    def logits(self) -> Tensor:
        """The mean of the heads; failing those, the output without its softmax."""
        if self.heads:
            return torch.cat(self.heads).mean(0)
        return self.output.clamp_min(1e-38).log() if are_probabilities(self.output) else self.output

    def _by_draw(self, values: Tensor, size: int) -> Tensor:
        """With shape (draws, samples, size), from a model that runs several copies of its input at once."""
        count = len(self._x)
        return values.reshape(count, -1, size).transpose(0, 1) if self._in_turn else values.reshape(-1, count, size)

    def _enter(self, entry: Tensor) -> Tensor:
        self.entries.append(entry.detach().float().clone())
        x, size = self._x - self._x.detach(), self._x[0].numel()
        if entry.ndim == x.ndim == 4 and entry.shape[1] == x.shape[1] and entry.shape[2:] != x.shape[2:]:
            x = functional.interpolate(x, entry.shape[2:], mode="bilinear") if len(entry) == len(x) else x
        if entry.numel() == x.numel():
            return entry + x.reshape(entry.shape).to(entry) if self._straight else entry
        if entry.numel() % x.numel() or entry.shape[1:].numel() not in (size, entry.numel() // len(x)):
            return entry
        likeness = []
        for self._in_turn in (False, True):
            likeness.append((self._by_draw(entry.detach(), size) * self._x.detach().flatten(1)).sum())
        self._in_turn = bool(likeness[1] > likeness[0])
        copies = x.flatten(1).expand(entry.numel() // x.numel(), -1, -1)
        copies = (copies.transpose(0, 1) if self._in_turn else copies).reshape(entry.shape)
        return entry + copies.to(entry) if self._straight else entry

    def handle(self, call: Call) -> object:
        if call.function in _GRADIENTS:
            if self._first and self.heads:
                raise _Enough
            self.takes_gradients, self.heads = True, []
            return call.run()
        given = [leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor)]
        features, first = [tensor for tensor in given if tensor in self._features], call.args[0] if call.args else None
        real = isinstance(first, Tensor) and first.is_floating_point()
        if real and call.name in ("numpy", "__array__"):
            return call._replace(args=(call.args[0].detach(), *call.args[1:])).run()
        self.has_stairs |= (stair := real and call.name in _STAIRS)
        entering = real and call.name in _LAYERS and not features and not isinstance(first, nn.Parameter)
        if not (features or entering or stair):
            return call.run()
        with torch.inference_mode(False), torch.set_grad_enabled(self._graph or torch.is_grad_enabled()):
            if entering:
                call = call._replace(args=(self._enter(call.args[0]), *call.args[1:]))
            result = call.args[0] if call.name == "detach" and self._graph else call.run()
            if stair:
                result = result.detach() + (call.args[0] - call.args[0].detach())
            if features or entering:
                self._follow(result, call.name in _LAYERS, any(t.shape[-1:] == (self._classes,) for t in features))
        return result

    def _follow(self, result: object, by_layer: bool, from_logits: bool) -> None:
        for part in tree_leaves(result):
            if isinstance(part, Tensor) and part.is_floating_point():
                self._features[part] = True
        if by_layer and from_logits and self.heads:  # those were features, as many as there are classes
            self.heads.pop()
        if not (isinstance(result, Tensor) and result.is_floating_point() and (by_layer or not from_logits)):
            return
        if (
            result.ndim in (2, 3)
            and result.shape[-1] == self._classes
            and result.numel() % (len(self._x) * self._classes) == 0
        ):
            self.heads.append(self._by_draw(result.float().clone(), self._classes))


def are_probabilities(output: Tensor) -> bool:
    return bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-3).all())
