"""Gradients for a model whose own are noisy, shattered or missing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from art_s2o.attacks.descent import Gradient, input_gradient
from art_s2o.attacks.losses import Loss
from art_s2o.network import Forward
from art_s2o.threat import ThreatModel, per_sample


def _jitter(x: Tensor, threat: ThreatModel) -> Tensor:
    """Random signs. Stretched by :func:`_reach`, they are no longer than eps."""
    size = threat.eps / threat.norm.diagonal(x)
    return torch.empty_like(x).bernoulli_().mul_(2 * size).sub_(size)


def _reach(x: Tensor, threat: ThreatModel) -> Tensor:
    return threat.for_any(x).geometry(x.device)[1]


def averaged(draws: int, threat: ThreatModel | None = None) -> Gradient:
    """The mean gradient over a random model's draws or, given ``threat``, over points around x."""

    def gradient(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        slope, logits = torch.zeros_like(x), []
        for _ in range(draws):
            one, output = input_gradient(
                model, loss, x if threat is None else x + _reach(x, threat) * _jitter(x, threat) / 2, target
            )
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
        reach = _reach(x, threat)
        together = max(1, min(pairs, batch_size // len(x)))
        points, targets = torch.cat([x] * together), torch.cat([target] * together)
        for _ in range(-(-pairs // together)):
            jitter = _jitter(points, threat)
            ahead, behind = (
                loss(model((points + reach * side).clamp(*bounds)).float(), targets) for side in (jitter, -jitter)
            )
            slope += (per_sample((ahead - behind).nan_to_num(0, 0, 0), x) * jitter).unflatten(0, (together, -1)).sum(0)
        return slope / reach.masked_fill(reach == 0, torch.inf), model(x).float()

    return gradient


def hazy(gradient: Gradient, low: Tensor, high: Tensor, shares: Iterable[float]) -> Gradient:
    """``gradient`` at x blended with noise between ``low`` and ``high``, by each of ``shares`` in turn.

    A unit that is off everywhere near x shows there. Features that could only leave the bounds are left out.
    """
    upcoming = iter(shares)

    def blended(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        slope, logits = gradient(model, loss, x.lerp(low + (high - low) * torch.rand_like(x), next(upcoming)), target)
        return slope.masked_fill(torch.where(slope < 0, x <= low, x >= high), 0), logits

    return blended
