"""Accuracy against eps. An example found at one radius counts at every larger one, and seeds the next smaller."""

from collections.abc import Sequence

import torch
from torch import Tensor

from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.fast import search_all
from art_s2o.evaluation.guides import guides_of
from art_s2o.evaluation.margin_search import brief
from art_s2o.threat import ThreatModel, parse_radius, per_sample

_MULTIPLES = (0.25, 0.5, 0.75, 1.5, 2.0)
_LADDER = brief(6, 3)


def curve_radii(curve: bool | Sequence[float | str] | None, threat: ThreatModel) -> list[float]:
    """The radii in rising order, with 0 and eps among them; none if no curve is asked for."""
    if curve is None or curve is False:
        return []
    if len(threat.members) > 1:
        if curve is not True:
            raise ValueError("a union has no one radius to draw a curve along; evaluate each of its norms for that")
        return []
    if curve is True:
        radii = [multiple * threat.eps for multiple in _MULTIPLES if multiple * threat.eps < threat.too_wide]
    else:
        radii = [threat.with_eps(parse_radius(radius, "each radius of the curve")).eps for radius in curve]
    return sorted({0.0, threat.eps, *radii})


def _attack_at(arena: Arena, radius: float, indices: Tensor, seeds: Tensor | None = None) -> Arena:
    """``seeds`` are examples from a larger radius, which are shrunk and tried first."""
    trial = arena.trial(indices, radius)
    for batch in () if seeds is None else trial.batches(trial.survivors()):
        assert seeds is not None
        ball, delta = trial.ball(batch), seeds[indices[batch]] - trial.x[batch]
        shrink = per_sample(radius / ball.norm.length(delta).clamp_min(radius), delta)
        trial.submit(batch, ball.project(ball.centre + shrink * delta))
    search_all(trial, _LADDER)
    return trial


def trace_curve(arena: Arena, radii: Sequence[float], searched: bool) -> dict[float, Tensor]:
    """Which samples stand at each radius but 0 and eps. What is found at a smaller one counts for the arena too.

    Args:
        searched: The ``fast`` suite has run at eps, so its survivors need no shorter search at less.
    """
    eps, standing, seeds = arena.threat.eps, dict[float, Tensor](), arena.adversarial.clone()
    with arena.stage("curve"):
        guides_of(arena)
        left = (arena.correct & ~arena.robust if searched else arena.correct).nonzero()[:, 0]
        for radius in sorted((radius for radius in radii if 0 < radius < eps), reverse=True):
            if len(left):
                trial = _attack_at(arena, radius, left, seeds)
                seeds[left], left = trial.adversarial, left[~trial.robust]
            for batch in arena.batches(left[arena.robust[left]]):
                arena.submit(batch, seeds[batch])
            standing[radius] = arena.correct.index_fill(0, left, False)
        left = arena.survivors()
        for radius in (radius for radius in radii if radius > eps):
            left = left[_attack_at(arena, radius, left).robust] if len(left) else left
            standing[radius] = torch.zeros_like(arena.robust).index_fill(0, left, True)
    return standing
