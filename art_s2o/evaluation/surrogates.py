"""Ways to get a direction out of a model that hides its gradient. They guide attacks; they never give a verdict."""

import torch
from torch import Tensor

from art_s2o.attacks.descent import Gradient, input_gradient
from art_s2o.attacks.losses import Loss
from art_s2o.network import Call, Forward, Intercept, as_logits
from art_s2o.threat import ThreatModel, per_sample

_SQUASHES = {"softmax", "sigmoid", "tanh"}
_STAIRS = {"round", "floor", "ceil", "trunc", "sign"}
_LAYERS = {"conv1d", "conv2d", "conv3d", "linear"}


def are_probabilities(output: Tensor) -> bool:
    return bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-3).all())


class _Rewire(Intercept):
    """Notes what went into each softmax. Given ``source``, it also lets gradients through steps and back to it."""

    def __init__(self, source: Tensor | None) -> None:
        self.source, self.seeking = source, source is not None
        self.squashed: list[tuple[Tensor, Tensor]] = []

    def handle(self, call: Call) -> object:
        name, first = call.name, call.args[0] if call.args else None
        if self.source is not None and isinstance(first, Tensor) and first.is_floating_point():
            if name == "detach" and not self.seeking:
                return first
            if name in _STAIRS:
                return call.run().detach() + (first - first.detach())
            if name in _LAYERS and self.seeking:
                self.seeking = False
                if first.numel() == self.source.numel():  # treat all preprocessing as the identity (BPDA)
                    through = first.detach() + (self.source - self.source.detach()).reshape(first.shape)
                    call = call._replace(args=(through, *call.args[1:]))
        result = call.run()
        if name in _SQUASHES and isinstance(first, Tensor):
            self.squashed.append((result, first))
        return result


def see_through(model: Forward, *, straight: bool) -> Forward:
    """The model without a final softmax and, if ``straight``, with straight-through gradients."""

    def forward(x: Tensor) -> Tensor:
        with _Rewire(x if straight else None) as mode:
            output = as_logits(model(x.contiguous()))
        if mode.squashed and mode.squashed[-1][0] is output:
            return mode.squashed[-1][1]
        return output.clamp_min(1e-38).log() if are_probabilities(output) else output

    return forward


def _jitter(x: Tensor, threat: ThreatModel) -> Tensor:
    """Random signs, of length eps."""
    size = threat.eps / threat.norm.diagonal(x)
    return torch.empty_like(x).bernoulli_().mul_(2 * size).sub_(size)


def averaged(draws: int, threat: ThreatModel | None = None) -> Gradient:
    """The mean gradient over a random model's draws or, given ``threat``, over points around x."""

    def gradient(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        slope, logits = torch.zeros_like(x), []
        for _ in range(draws):
            one, output = input_gradient(model, loss, x if threat is None else x + _jitter(x, threat) / 2, target)
            slope += one.nan_to_num(0, 0, 0)
            logits.append(output)
        with torch.no_grad():
            return slope, torch.stack(logits).mean(0) if threat is None else model(x).float()

    return gradient


def estimated(pairs: int, threat: ThreatModel, batch_size: int) -> Gradient:
    """A gradient from loss values alone, at ``pairs`` pairs of opposite points (SPSA)."""

    @torch.no_grad()
    def gradient(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        slope, bounds = torch.zeros_like(x), threat.bounds_on(x.device)
        together = max(1, min(pairs, batch_size // len(x)))
        points, targets = torch.cat([x] * together), torch.cat([target] * together)
        for _ in range(-(-pairs // together)):
            jitter = _jitter(points, threat)
            ahead, behind = (loss(model((points + side).clamp(*bounds)).float(), targets) for side in (jitter, -jitter))
            slope += (per_sample((ahead - behind).nan_to_num(0, 0, 0), x) * jitter).unflatten(0, (together, -1)).sum(0)
        return slope, model(x).float()

    return gradient
