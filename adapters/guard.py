"""What stands between a peer's attack and the user's model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from art_s2o.network import Forward, frozen, logits_of
from art_s2o.support.randomness import resolve_seed, seeded
from art_s2o.threat import ThreatModel


class Proxy(nn.Module):
    """A module with no parts, so that a peer's ``train()``, ``to()`` and ``backward()`` never reach the model."""

    def __init__(self, model: Forward, device: torch.device, decode: Forward = lambda x: x) -> None:
        super().__init__()
        self._logits = lambda x: logits_of(model, decode(x)).float()
        self.anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)  # peers read the device off it
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self._logits(x)
        inner = x.view_as(x)
        inner.register_hook(lambda gradient: gradient.contiguous())  # peers call .view on it
        logits = self._logits(inner)
        return logits if logits.requires_grad else logits + 0 * x.sum()


class UnitBox:
    """Maps any input to the NCHW batches in [0, 1] that torchattacks and AutoAttack insist on, and back.

    Infinite bounds are replaced by the farthest that an attack on ``x`` could go.
    """

    def __init__(self, threat: ThreatModel, x: Tensor) -> None:
        low, high = threat.extent
        if low >= 0 and high <= 1:
            low, high = 0, 1
        self.low = low if low > -torch.inf else float(x.min()) - threat.eps
        self.span = (high if high < torch.inf else float(x.max()) + threat.eps) - self.low
        self.eps = threat.eps / self.span
        self._shape, self._bounds = x.shape[1:], threat.bounds_on(x.device)
        self._unchanged = bool((threat.low == 0).all() and (threat.high == 1).all())

    def encode(self, x: Tensor) -> Tensor:
        x = x if self._unchanged else (x - self.low) / self.span
        return (x if x.ndim == 4 else x.reshape(len(x), 1, 1, -1)).contiguous()

    def decode(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), *self._shape)
        return x if self._unchanged else (x * self.span + self.low).clamp(*self._bounds)


@contextmanager
def guarded(model: Forward, device: torch.device) -> Iterator[None]:
    """Freeze the model, leave autocast, and undo the peer's reseeding and its removal of a debugger's trace."""
    trace = sys.gettrace()
    with frozen(model) if isinstance(model, nn.Module) else nullcontext(), torch.enable_grad():
        try:
            with seeded(resolve_seed(None)), torch.autocast(device.type, enabled=False):
                yield
        finally:
            sys.settrace(trace)


@contextmanager
def rebound(
    attack: object, is_attack: Callable[[object], bool], replace: Callable[[str, object], object]
) -> Iterator[None]:
    """For one block, set each attribute of the attack and of the attacks inside it to ``replace(name, value)``."""
    originals: list[tuple[object, str, object]] = []
    pending, seen = [attack], set()
    try:
        while pending:
            if id(current := pending.pop()) in seen:
                continue
            seen.add(id(current))
            for name, value in list(vars(current).items()):
                pending += filter(is_attack, value if isinstance(value, list | tuple) else [value])
                if (replacement := replace(name, value)) is not value:
                    originals.append((current, name, value))
                    vars(current)[name] = replacement
        yield
    finally:
        for owner, name, value in originals:
            vars(owner)[name] = value
