"""The search behind the ``fast`` suite. It spends passes on the (sample, target class) pairs nearest to falling.

A pair's *share* is how much of its clean logit margin, or of the median one if that is larger, is gone. At 1 the sample
is broken. Every pair gets the first of several rungs, and each later one if it clears that rung's bar. The bars follow
the model.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from art_s2o.attacks.descent import Best, Gradient, descend, input_gradient
from art_s2o.attacks.losses import margin, pair_margin
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.gradients import hazy
from art_s2o.network import Forward


@dataclass(frozen=True)
class Rung:
    """A run, and what it takes to be given one.

    Attributes:
        bar: A pair whose share reaches this always gets the run.
        leaders: So does this part of the survivors' number, from the top, to show what the run gains on this model.
        slack: When a pair falls later on, so does every pair within this distance of the share that it had.
        radii: The run starts afresh, from a random point. Without any it goes on from the pair's best point.
        haze: It first shrinks its ball through those multiples of eps, on gradients from under this much fading noise.
        most: A fresh run that gains lowers its own bar, and those of later ones, up to so many pairs a sample.
        reach: On a rough model they go at least this far below 1.
        trust: On any other, they go this many times the largest gain below 1.
        copies: Runs for each pair, side by side.
        encore: It is given only where fresh runs have broken a tenth of the samples, as then their luck matters.
        stride: What its steps are multiplied by. Short ones polish the best point.
        leaps: It ends with a step to the best point of the linearised loss, which is exact on a linear model.
    """

    steps: int
    bar: float = 0.0
    leaders: float = 0.0
    slack: float = 0.0
    radii: tuple[float, ...] = ()
    haze: float = 0.0
    most: float = 0.0
    reach: float = 0.0
    trust: float = 5.0
    copies: int = 1
    leaps: bool = False
    encore: bool = False
    stride: float = 1.0

    @property
    def steps_per_radius(self) -> int:
        return min(8, self.steps // 2 + 1) if self.haze else 0

    @property
    def passes(self) -> int:
        return 2 * (self.steps + len(self.radii) * self.steps_per_radius) + 1


@dataclass(frozen=True)
class Ladder:
    """How many targets each sample starts with, the rungs, and the most passes for each sample that is attacked."""

    targets: int
    rungs: tuple[Rung, ...]
    budget: float = math.inf


_WIDE, _SHRINKING, _GENTLE, _RESTART = (6, 4, 3, 2), (3, 2, 1.5, 1), (1.5, 1.2, 1), (1,)
FULL = Ladder(
    9,
    (
        Rung(2),
        Rung(8, bar=0.7, leaders=0.9, slack=0.10),
        Rung(25, bar=0.9, leaders=0.25, slack=0.05, leaps=True),
        Rung(15, bar=0.95, leaders=0.05, slack=0.02, radii=_SHRINKING, haze=0.6, most=1.5, reach=1),
        Rung(10, bar=1, radii=_WIDE, haze=0.3, most=1, reach=1, trust=0, encore=True),
        Rung(30, bar=0.95, leaders=0.05, slack=0.02, radii=_RESTART, most=0.2),
        Rung(80, bar=0.97, leaders=0.05, slack=0.02),
        Rung(15, bar=0.99, radii=_GENTLE, haze=0.3, most=0.3, reach=0.3),
        Rung(15, bar=0.995, radii=_SHRINKING, haze=0.6, most=0.3, reach=0.3),
        Rung(12, bar=0.98, radii=_RESTART * 3, haze=0.3, most=0.2, reach=0.4, copies=3),
        Rung(60, bar=0.99, radii=_RESTART, copies=3),
        Rung(25, bar=0.995, radii=_RESTART * 3, haze=0.2, copies=6),
        Rung(100, bar=0.998, radii=_RESTART, copies=4),
        Rung(30, bar=1, radii=_WIDE, haze=0.05, most=0.04, reach=0.1, trust=0, copies=4),
        Rung(12, bar=1, radii=_RESTART * 3, haze=0.3, most=0.04, reach=0.1, trust=0.4, copies=32),
        Rung(40, bar=0.99, stride=0.02),
    ),
)
OPENING_STEPS = 3
FEWEST_LEADERS = 4
MOMENTUM = 0.5
SENSITIVITY_PROBES = 24
ROUGH = 0.04
_FOOLED = 1e30
_LEAP = 2e3


def brief(steps: int, targets: int, budget: float = math.inf) -> Ladder:
    """For validation, the curve and the check of other attacks."""
    rungs = (
        Rung(1),
        Rung(steps, 0.75, 0.1, 0.05),
        Rung(steps, 0.97, 0.05, 0.02, (2, 1), 0.6, 1),
        Rung(2 * steps, 0.95, 0, 0.02),
    )
    return Ladder(targets, rungs, budget)


def cosine(steps: int, first: float) -> list[float]:
    return [first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


class MarginSearch:
    """Attack the arena's survivors through ``model``, which may be a stand-in with better gradients.

    Attributes:
        closest: Per sample, the point that came nearest to fooling the model.
        closest_margin: The margin there, below zero for a survivor.
    """

    def __init__(
        self, arena: Arena, model: Forward, gradient: Gradient = input_gradient, ladder: Ladder = FULL
    ) -> None:
        self.arena, self.model, self.gradient, self.rungs, self._ladder = arena, model, gradient, ladder.rungs, ladder
        self.logits = torch.zeros_like(arena.clean_logits)
        with torch.no_grad():
            for batch in arena.batches(arena.survivors()):
                self.logits[batch] = model(arena.inputs(batch)).float()
        self.gaps = (self.logits.gather(1, arena.y[:, None]) - self.logits).nan_to_num(_FOOLED).clamp_min(1e-12)
        self.untried = torch.ones_like(self.gaps, dtype=torch.bool).scatter(1, arena.y[:, None], False)
        self.closest, self.closest_margin = arena.x.clone(), margin(self.logits, arena.y)
        self.samples = self.targets = arena.y[:0]
        self.shares = self.gaps.new_empty(0)
        self.before = self.gaps.new_empty(0, len(self.rungs))  # each pair's share when it got each rung; else NaN
        self.fell = self.untried[:0, 0]
        least = self.gaps.masked_fill(~self.untried, torch.inf).amin(1)[arena.robust]
        self._scales = self.gaps.clamp_min(least.median())  # little is missing where the margin was small to start with
        self._likeliest = self.gaps.masked_fill(~self.untried, torch.inf).argmin(1)
        reach = arena.threat.eps * arena.threat.for_any(arena.x).geometry(arena.x.device)[1]
        widest = arena.x.amin(0) - reach, arena.x.amax(0) + reach
        self.low, self.high = [
            b.where(b.isfinite(), w) for b, w in zip(arena.threat.bounds_on(arena.x.device), widest, strict=True)
        ]
        self._gain, self._scatter = 0.0, list[float]()
        self._broken_afresh = 0
        self._points: dict[int, Tensor] = {}
        self._passes_left = ladder.budget * max(1, int(arena.robust.sum()))

    @property
    def rough(self) -> bool:
        """Fresh runs end far from where the pair had got to before, so the loss has many local optima."""
        return self.arena.threat.norm.rough or sum(self._scatter) > ROUGH * len(self._scatter) or self._gain > 2 * ROUGH

    def run(self) -> None:
        arena = self.arena
        for batch in arena.batches(arena.survivors()):
            self._attack(batch, self._likeliest[batch], Rung(OPENING_STEPS))
        self._entered = int(arena.robust.sum())
        self._enter(-self.gaps)
        self._climb()
        if self._ladder is FULL and self.untried[arena.robust].any():
            self._widen()

    def _attack(
        self, samples: Tensor, targets: Tensor, rung: Rung, start: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One run on a batch of pairs. Gives each pair's best point and its share."""
        arena, ball, y = self.arena, self.arena.ball(samples), self.arena.y[samples]
        x, pairs = ball.centre, torch.stack([y, targets], 1)
        best = Best(
            x, lambda logits: torch.where(logits.argmax(1) != y, margin(logits, y) + 1e-30, pair_margin(logits, pairs))
        )
        run = partial(descend, self.model, pair_margin, pairs, momentum=MOMENTUM, gradient=self.gradient)
        start, first = x if start is None else arena.subject.prepared.arrange(start), rung.stride * ball.norm.first_step
        if rung.radii:
            start = ball.corner()
        if rung.haze:
            fading = torch.linspace(rung.haze, 0, len(rung.radii) * rung.steps_per_radius).tolist()
            gradient, first = hazy(self.gradient, self.low, self.high, fading), first / 2
            for wider in (arena.ball(samples, radius) for radius in rung.radii):
                start = run(wider, wider.project(start), cosine(rung.steps_per_radius, first), gradient=gradient)
        sizes = cosine(rung.steps, first) + [_LEAP] * rung.leaps
        run(ball, ball.project(start) if rung.haze else start, sizes, observe=best)
        self._passes_left -= len(samples) * rung.passes
        self.closest_margin.scatter_reduce_(0, samples, best.value, "amax")
        nearest = best.value == self.closest_margin[samples]
        self.closest[samples[nearest]] = best.x[nearest]
        arena.submit(samples[best.value >= 0], best.x[best.value >= 0])
        return best.x, (1 + best.value / self._scales[samples, targets]).nan_to_num(-_FOOLED).clamp(-_FOOLED, 1)

    def _enter(self, priority: Tensor) -> None:
        """Add each survivor's few untried targets of highest priority. Those at minus infinity stay out."""
        eligible = priority.masked_fill(~(self.untried & self.arena.robust[:, None]), -torch.inf)
        values, targets = eligible.topk(min(self._ladder.targets, eligible.shape[1]), 1)
        place, samples = (values > -torch.inf).T.nonzero().unbind(1)  # likeliest targets first: they spare the rest
        targets = targets[samples, place]
        self.untried[samples, targets] = False
        self.samples, self.targets = torch.cat([self.samples, samples]), torch.cat([self.targets, targets])
        self.shares = torch.cat([self.shares, self.shares.new_zeros(len(samples))])
        self.before = torch.cat([self.before, self.before.new_full((len(samples), len(self.rungs)), torch.nan)])
        self.fell = torch.cat([self.fell, torch.zeros_like(samples, dtype=torch.bool)])

    def _due(self, level: int) -> Tensor:
        """The pairs that have earned the run at ``level`` and not had it, as far as the budget goes."""
        rung, standing, had = self.rungs[level], self.arena.robust[self.samples], ~self.before[:, level].isnan()
        affordable = int(min(len(had), max(0, self._passes_left / rung.passes)))
        if level == 0:
            return (standing & ~had).nonzero()[:affordable, 0]
        if rung.encore and self._broken_afresh < 0.1 * self._entered:
            return self.samples[:0]
        bar, survivors = rung.bar, int(self.arena.robust.sum())
        if not rung.radii and (fell_later := self.fell & had).any():
            bar = min(bar, float(self.before[fell_later, level].min()) - rung.slack)
        shares = self.shares
        if rung.radii and self.rough:  # then a share says little, and the likeliest class is as good a guess
            best = shares.new_zeros(len(self.gaps)).scatter_reduce(0, self.samples, shares, "amax")
            shares = torch.where(self._likeliest[self.samples] == self.targets, best[self.samples], shares)
        values, order = shares.masked_fill(~standing, -torch.inf).sort(descending=True, stable=True)
        place = torch.arange(len(order), device=order.device)
        earned = (values >= bar) | (place < max(FEWEST_LEADERS if rung.leaders else 0, rung.leaders * survivors))
        if rung.most:
            reach = max(2 * self._gain, rung.reach) if self.rough else rung.trust * self._gain + rung.slack
            earned |= (values >= 1 - reach) & (place < max(FEWEST_LEADERS, rung.most * self._entered))
        if rung.radii and rung.leaders:  # a sample that no step has moved is no safer for that
            unmoved = self.shares < 1 + 1e-4 - (self.gaps / self._scales)[self.samples, self.targets]
            earned |= ((self._likeliest[self.samples] == self.targets) & unmoved)[order]
        return order[earned & (standing & ~had)[order]][:affordable]

    def _climb(self) -> None:
        """Give out runs until no pair is owed one. Each fall lowers the bars and frees a place."""
        owed = True
        while owed:
            owed = False
            for level in range(len(self.rungs)):
                due = self._due(level).repeat(self.rungs[level].copies)
                while len(due := due[self.arena.robust[self.samples[due]]]):
                    self._promote(due[: self.arena.batch_size], level)
                    due, owed = due[self.arena.batch_size :], True

    def _promote(self, pairs: Tensor, level: int) -> None:
        rung, samples, before = self.rungs[level], self.samples[pairs], self.shares[pairs]
        numbered = zip(pairs.tolist(), self.arena.x[samples], strict=True)
        start = torch.stack([self._points.get(pair, x) for pair, x in numbered]) if level and not rung.radii else None
        standing = int(self.arena.robust.sum())
        points, shares = self._attack(samples, self.targets[pairs], rung, start)
        self._broken_afresh += standing - int(self.arena.robust.sum()) if rung.radii else 0
        self.before[pairs, level] = before
        self.shares.scatter_reduce_(0, pairs, shares, "amax")
        self.fell[pairs[(shares >= 1) & ~self.arena.robust[samples]]] = True
        if rung.radii and (compared := ~self.before[pairs, min(level, 2)].isnan()).any():
            self._gain = max(self._gain, float((shares - before)[compared].max()))
            self._scatter += (shares - before)[compared].abs().clamp_max(1).tolist() if rung.radii == _RESTART else []
        if level:  # the first rung is cheaper to repeat than to store for every pair
            kept = shares >= (self.shares[pairs] if level > 1 else shares)
            self._points |= {
                pair: point.clone() for pair, point in zip(pairs[kept].tolist(), points[kept], strict=True)
            }

    def _widen(self) -> None:
        """With many classes, go on to those that a low logit hid but whose margin moves fast.

        Random probes measure how fast every margin moves at once. The pairs tried so far turn that into a share.
        """
        arena, speed = self.arena, torch.zeros_like(self.gaps)
        with torch.no_grad():
            for batch in arena.batches(arena.survivors()):
                ball = arena.ball(batch)
                for _ in range(SENSITIVITY_PROBES):
                    change = self.model(ball.corner()).float() - self.logits[batch]
                    speed[batch] += (change - change.gather(1, arena.y[batch, None])).square()
        promise = (speed.sqrt() / self.gaps).nan_to_num(0)
        ratios = (self.shares / promise[self.samples, self.targets])[arena.robust[self.samples]]
        expected = promise * ratios[ratios.isfinite()].nanmedian()
        standing = None
        while standing != (standing := int(arena.robust.sum())):
            self._enter(expected.masked_fill(~(expected >= 0.5), -torch.inf))
            self._climb()
