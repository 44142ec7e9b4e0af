"""Judging a quicker way to attack by what matters: the loss that it reaches, measured in float32.

Gradients would mislead. In bfloat16 a quarter of a deep ReLU network's gradient is rounding, at no cost to the attack.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from art_s2o.attacks.descent import descend
from art_s2o.attacks.losses import Loss, cross_entropy
from art_s2o.network import Forward
from art_s2o.network.prepared import first_line
from art_s2o.support.randomness import seeded
from art_s2o.threat import Ball, ThreatModel

Ascent = Callable[[Loss, Tensor, Ball, Tensor, Sequence[float]], Tensor]

_SIZES = (0.5, 0.5, 0.5)
_AT_A_TIME, _MOST_SAMPLES = 4, 32
_CLEARLY_AS_STRONG, _AS_STRONG = 0.95, 0.9
_AS_STRONG_IN_ONE_BATCH = 0.8


def _gains(model: Forward, loss: Loss, target: Tensor, ball: Ball, ways: Sequence[Ascent]) -> Tensor:
    """How far each of ``ways`` raises the loss from one random start."""
    start = ball.sample()
    points = [start, *(way(loss, target, ball, start, _SIZES) for way in ways)]
    with torch.no_grad(), torch.autocast(start.device.type, enabled=False):
        values = torch.stack([loss(model(point).float(), target) for point in points])
    return (values[1:] - values[0]).sum(1)


def _reaches(gains: Tensor, share: float) -> bool:
    ours, plain = gains.tolist()
    return ours >= plain - (1 - share) * abs(plain)


def rounds_away(threat: ThreatModel, x: Tensor) -> bool:
    """Whether bfloat16 moves some input by over a quarter of eps."""
    return any(m.geometry(x.device)[0].length(x.bfloat16() - x).max() > m.eps / 4 for m in threat.members)


def bfloat16_objection(model: Forward, rough: Ascent, threat: ThreatModel, x: Tensor, y: Tensor) -> str | None:
    """Why ``rough`` must not replace the float32 attack, if so. It looks at more samples only while in doubt."""
    gains, exact = x.new_zeros(2), partial(descend, model)
    with seeded(0):
        for part, labels in zip(x[:_MOST_SAMPLES].split(_AT_A_TIME), y.split(_AT_A_TIME), strict=False):
            try:
                gains += _gains(model, cross_entropy, labels, threat.around(part), (rough, exact))
            except (RuntimeError, TypeError) as error:  # an operation without a bfloat16 kernel
                return f"the model fails with it: {first_line(error)}"
            if _reaches(gains, _CLEARLY_AS_STRONG):
                break
    return None if _reaches(gains, _AS_STRONG) else "it weakens the attack"


def is_as_strong(model: Forward, quick: Ascent, plain: Ascent, loss: Loss, target: Tensor, ball: Ball) -> bool:
    """Whether ``quick`` reaches the loss that ``plain`` does, on a batch of the shape that it was compiled for.

    The target is shifted by one place. With its own, TRADES starts at a minimum, where rounding picks the direction.
    """
    with seeded(0):
        return _reaches(_gains(model, loss, target.roll(1, -1), ball, (quick, plain)), _AS_STRONG_IN_ONE_BATCH)
