"""Examples on the grid of whole-number input, which an 8-bit image or a column of counts can hold."""

from functools import partial

import torch
from torch import Tensor

from art_s2o.attacks.descent import Best, descend, input_gradient
from art_s2o.attacks.losses import Loss, margin
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.guides import guides_of
from art_s2o.evaluation.margin_search import MOMENTUM, cosine
from art_s2o.network import Forward
from art_s2o.threat import ThreatModel, per_sample

_ROUNDED_UP_FROM = (0.5, 0.55, 0.6, 0.7, 0.8, 0.9, 0.999)
_RUNS = (10, 30, 60)


def snap(threat: ThreatModel, levels: Tensor, x: Tensor, points: Tensor) -> Tensor:
    """Allowed points near ``points``, with so many ``levels`` to a unit. A feature with 0 levels is continuous."""
    moves, snapped = (points - x) * levels, x
    left = torch.ones(len(x), dtype=torch.bool, device=x.device)
    for part in _ROUNDED_UP_FROM:  # the less is rounded up, the shorter the change
        whole = (x * levels).round() + moves.sign() * (moves.abs() + 1 - part).floor()
        candidate = torch.where(levels > 0, whole / levels, points)
        taken = left & threat.allows(x, candidate)
        snapped, left = torch.where(per_sample(taken, x), candidate, snapped), left & ~taken
        if not left.any():
            break
    return snapped


def _run(arena: Arena, guide: Forward, rows: Tensor, start: Tensor, levels: Tensor, steps: int) -> Tensor:
    """The attack goes on between the levels, and the model sees only the rounded points."""
    ball, y = arena.ball(rows), arena.y[rows]
    rounded, best = (
        partial(snap, arena.threat.at(rows, arena.x), levels, ball.centre),
        Best(start, partial(margin, y=y)),
    )

    def gradient(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        slope, logits = input_gradient(model, loss, point := rounded(x), target)
        best(point, logits)
        return slope, logits

    sizes = cosine(steps, ball.norm.first_step / 2)
    descend(guide, margin, y, ball, ball.project(start), sizes, momentum=MOMENTUM, gradient=gradient)
    return best.x


def on_grid(arena: Arena, examples: Tensor, levels: Tensor) -> Tensor:
    """``examples`` rounded. Those that then fail are attacked further, by each member of a union."""
    rounded = snap(arena.threat, levels, arena.x, examples)
    for rows in arena.batches(arena.survivors()):
        arena.submit(rows, rounded[rows])
    lost = (arena.robust & (examples != arena.x).flatten(1).any(1)).nonzero()[:, 0]
    for member in arena.threat.members:
        if not len(lost):
            break
        trial = Arena(arena.subject, arena.x[lost], arena.y[lost], member.at(lost, arena.x), arena.batch_size, 0)
        for guide in guides_of(trial).values():
            for steps in _RUNS:
                for rows in trial.batches(trial.survivors()):
                    trial.submit(rows, _run(trial, guide, rows, examples[lost[rows]], levels, steps))
        rounded[lost[~trial.robust]], lost = trial.adversarial[~trial.robust], lost[trial.robust]
    return rounded
