"""Accuracy against eps. An example found at one radius counts at every larger one, and seeds the next smaller."""

from collections.abc import Sequence

from torch import Tensor

from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.fast import run_fast
from art_s2o.threat import ThreatModel, parse_radius

_MULTIPLES = (0.25, 0.5, 0.75, 1.5, 2.0)


def curve_radii(curve: bool | Sequence[float | str] | None, threat: ThreatModel) -> list[float]:
    """The radii in rising order, with 0 and eps among them; none if no curve is asked for."""
    if curve is None or curve is False:
        return []
    if curve is True:
        radii = [multiple * threat.eps for multiple in _MULTIPLES if multiple * threat.eps < threat.too_wide]
    else:
        radii = [threat.with_eps(parse_radius(radius, "each radius of the curve")).eps for radius in curve]
    return sorted({0.0, threat.eps, *radii})


def _attack_at(arena: Arena, radius: float, indices: Tensor, examples: Tensor | None, scale: float = 1.0) -> Tensor:
    """Which of ``indices`` stand at ``radius``. ``examples`` are shrunk by ``scale``, tried first and updated."""
    if not len(indices):
        return indices
    trial = Arena(
        arena.subject, arena.x[indices], arena.y[indices], arena.threat.with_eps(radius), arena.batch_size, arena.seed
    )
    if examples is not None:
        for batch in trial.batches(trial.survivors()):
            ball = trial.threat.around(trial.x[batch])
            trial.submit(batch, ball.project(ball.centre.lerp(examples[indices[batch]], scale)))
    run_fast(trial)
    if examples is not None:
        examples[indices] = trial.adversarial
    return indices[trial.robust]


def trace_curve(arena: Arena, radii: Sequence[float], searched: bool) -> list[int]:
    """How many samples stand at each radius under the ``fast`` suite. ``searched``: it has run at eps already."""
    eps = arena.threat.eps
    standing = arena.survivors() if searched or eps == 0 else _attack_at(arena, eps, arena.survivors(), None)
    counts = {eps: len(standing), 0.0: int(arena.correct.sum())}
    fallen, examples, larger = arena.correct.index_fill(0, standing, False), arena.adversarial.clone(), eps
    for radius in sorted((radius for radius in radii if 0 < radius < eps), reverse=True):
        fallen[_attack_at(arena, radius, fallen.nonzero()[:, 0], examples, radius / larger)] = False
        counts[radius], larger = counts[0.0] - int(fallen.sum()), radius
    for radius in (radius for radius in radii if radius > eps):
        standing = _attack_at(arena, radius, standing, None)
        counts[radius] = len(standing)
    return [counts[radius] for radius in radii]
