"""The search behind the ``fast`` suite. It spends passes on the (sample, target class) pairs nearest to falling.

A pair's *share* is how much of its clean logit margin an attack has taken away; at 1 the sample is broken. Every pair
starts on the first of several rungs, each a longer run than the last, and climbs if its share clears that rung's bar.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from art_s2o.attacks.descent import Best, Gradient, descend, input_gradient
from art_s2o.attacks.losses import margin, pair_margin
from art_s2o.evaluation.arena import Arena
from art_s2o.network import Forward


@dataclass(frozen=True)
class Rung:
    """A run, and what it takes to be given one.

    Attributes:
        bar: A pair whose share reaches this always gets the run.
        leaders: So does this part of all pairs, from the top, to show what the run gains on this model.
        slack: When a pair falls later on, so does every pair within this distance of the share that it had.
    """

    steps: int
    bar: float = 0.0
    leaders: float = 1.0
    slack: float = 0.0
    restart: bool = False


RUNGS = (
    Rung(2),
    Rung(8, bar=0.7, leaders=0.10, slack=0.10),
    Rung(25, bar=0.9, leaders=0.03, slack=0.05),
    Rung(100, bar=0.97, leaders=0.008, slack=0.02),
    Rung(50, bar=0.95, leaders=0.004, slack=0.02, restart=True),
    *[Rung(40, bar=0.99, leaders=0, slack=0.005, restart=True)] * 3,
    *[Rung(100, bar=0.997, leaders=0, slack=0.001, restart=True)] * 4,
)
OPENING_STEPS = 3
TARGETS = 9
FEWEST_LEADERS = 4
MOMENTUM = 0.5
SENSITIVITY_PROBES = 24
_FOOLED = 1e30


def cosine(steps: int, first: float) -> list[float]:
    return [first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


class MarginSearch:
    """Attack the arena's survivors through ``model``, which may be a stand-in with better gradients.

    Attributes:
        closest: Per sample, the point that came nearest to fooling the model.
        closest_margin: The margin there, below zero for a survivor.
    """

    def __init__(self, arena: Arena, model: Forward, gradient: Gradient = input_gradient) -> None:
        self.arena, self.model, self.gradient = arena, model, gradient
        self.logits = torch.zeros_like(arena.clean_logits)
        with torch.no_grad():
            for batch in arena.batches(arena.survivors()):
                self.logits[batch] = model(arena.inputs(batch)).float()
        self.gaps = (self.logits.gather(1, arena.y[:, None]) - self.logits).nan_to_num(_FOOLED).clamp_min(1e-12)
        self.untried = torch.ones_like(self.gaps, dtype=torch.bool).scatter(1, arena.y[:, None], False)
        self.closest, self.closest_margin = arena.x.clone(), margin(self.logits, arena.y)
        self.samples = self.targets = arena.y[:0]
        self.shares = self.gaps.new_empty(0, len(RUNGS))  # after each rung; NaN before
        self.fell = self.untried[:0, 0]
        self._points: dict[int, Tensor] = {}

    def run(self) -> None:
        arena = self.arena
        for batch in arena.batches(arena.survivors()):
            runner_up = self.gaps[batch].masked_fill(~self.untried[batch], torch.inf).argmin(1)
            self._attack(batch, runner_up, OPENING_STEPS)
        self._enter(-self.gaps)
        self._climb()
        if self.untried[arena.robust].any():
            self._widen()

    def _attack(
        self, samples: Tensor, targets: Tensor, steps: int, start: Tensor | None = None, restart: bool = False
    ) -> tuple[Tensor, Tensor]:
        """One run on a batch of pairs. Gives each pair's best point and its share."""
        arena, x, y = self.arena, self.arena.inputs(samples), self.arena.y[samples]
        ball, pairs = arena.threat.around(x), torch.stack([y, targets], 1)
        best = Best(
            x, lambda logits: torch.where(logits.argmax(1) != y, margin(logits, y) + 1e-30, pair_margin(logits, pairs))
        )
        start = ball.sample() if restart else x if start is None else arena.subject.prepared.arrange(start)
        sizes = cosine(steps, ball.norm.first_step)
        descend(
            self.model, pair_margin, pairs, ball, start, sizes, momentum=MOMENTUM, gradient=self.gradient, observe=best
        )
        self.closest_margin.scatter_reduce_(0, samples, best.value, "amax")
        nearest = best.value == self.closest_margin[samples]
        self.closest[samples[nearest]] = best.x[nearest]
        arena.submit(samples[best.value >= 0], best.x[best.value >= 0])
        return best.x, 1 + best.value / self.gaps[samples, targets]

    def _enter(self, priority: Tensor) -> None:
        """Add each survivor's few untried targets of highest priority. Those at minus infinity stay out."""
        eligible = priority.masked_fill(~(self.untried & self.arena.robust[:, None]), -torch.inf)
        values, targets = eligible.topk(min(TARGETS, eligible.shape[1]), 1)
        place, samples = (values > -torch.inf).T.nonzero().unbind(1)  # likeliest targets first: they spare the rest
        targets = targets[samples, place]
        self.untried[samples, targets] = False
        self.samples, self.targets = torch.cat([self.samples, samples]), torch.cat([self.targets, targets])
        self.shares = torch.cat([self.shares, self.shares.new_full((len(samples), len(RUNGS)), torch.nan)])
        self.fell = torch.cat([self.fell, torch.zeros_like(samples, dtype=torch.bool)])

    def _due(self, level: int) -> Tensor:
        """The pairs that have earned the run at ``level`` and not had it."""
        rung, standing = RUNGS[level], self.arena.robust[self.samples]
        waiting = standing & self.shares[:, level].isnan()
        if level == 0:
            return waiting.nonzero()[:, 0]
        before, bar = self.shares[:, level - 1], rung.bar
        if (fell_later := self.fell & ~self.shares[:, level].isnan()).any():
            bar = min(bar, float(before[fell_later].min()) - rung.slack)
        ranked = before.masked_fill(~standing, -torch.inf).nan_to_num(-torch.inf, neginf=-torch.inf)
        leaders = max(
            FEWEST_LEADERS if rung.leaders else 0,
            math.ceil(rung.leaders * min(TARGETS, self.gaps.shape[1] - 1) * int(self.arena.robust.sum())),
        )
        values, order = ranked.sort(descending=True, stable=True)
        earned = (values >= bar) | ((torch.arange(len(order), device=order.device) < leaders) & (values > -torch.inf))
        return order[earned & waiting[order]]

    def _climb(self) -> None:
        """Give out runs, shortest first, until no pair is owed one. Each fall lowers the bars and frees a place."""
        level = 0
        while level < len(RUNGS):
            due = self._due(level)
            if not len(due):
                level += 1
                continue
            while len(due := due[self.arena.robust[self.samples[due]]]):
                self._promote(due[: self.arena.batch_size], level)
                due = due[self.arena.batch_size :]
            level = 0

    def _promote(self, pairs: Tensor, level: int) -> None:
        rung, samples = RUNGS[level], self.samples[pairs]
        warm = [self._points.pop(pair, None) for pair in pairs.tolist()]
        start = torch.stack([point for point in warm if point is not None]) if warm[0] is not None else None
        points, shares = self._attack(samples, self.targets[pairs], rung.steps, start, rung.restart)
        self.shares[pairs, level] = (
            shares.nan_to_num(-_FOOLED) if level == 0 else torch.maximum(shares, self.shares[pairs, level - 1])
        )
        self.fell[pairs] = (shares >= 1) & ~self.arena.robust[samples]
        if 0 < level < len(RUNGS) - 1:  # the first rung is cheaper to repeat than to store for every pair
            self._points |= {pair: point.clone() for pair, point in zip(pairs.tolist(), points, strict=True)}

    def _widen(self) -> None:
        """With many classes, go on to those that a low logit hid but whose margin moves fast.

        Random probes measure how fast every margin moves at once. The pairs tried so far turn that into a share.
        """
        arena, speed = self.arena, torch.zeros_like(self.gaps)
        with torch.no_grad():
            for batch in arena.batches(arena.survivors()):
                ball = arena.threat.around(arena.inputs(batch))
                for _ in range(SENSITIVITY_PROBES):
                    probe = ball.project(ball.centre + ball.radius * ball.norm.direction(torch.randn_like(ball.centre)))
                    change = self.model(probe).float() - self.logits[batch]
                    speed[batch] += (change - change.gather(1, arena.y[batch, None])).square()
        promise = (speed.sqrt() / self.gaps).nan_to_num(0)
        ratios = (self.shares[:, 0] / promise[self.samples, self.targets])[arena.robust[self.samples]]
        expected = promise * ratios[ratios.isfinite()].nanmedian()
        standing = None
        while standing != (standing := int(arena.robust.sum())):
            self._enter(expected.masked_fill(~(expected >= 0.5), -torch.inf))
            self._climb()
