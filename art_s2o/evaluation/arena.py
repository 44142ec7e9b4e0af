"""One chunk of samples under attack, and the verdicts on them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from art_s2o.attacks import Attack
from art_s2o.attacks.gradient import within
from art_s2o.evaluation.subject import Subject
from art_s2o.evaluation.verdict import Verdict, predict, verify
from art_s2o.network import Forward
from art_s2o.threat import Ball, ThreatModel

DRAWS_TO_CHOOSE = 32


@dataclass
class Tally:
    """What one attack did. ``survivors_only`` means that it saw only what the attacks before it left."""

    name: str
    survivors_only: bool
    broken: int = 0
    newly_broken: int = 0
    rejected: int = 0
    forward_passes: int = 0
    backward_passes: int = 0
    seconds: float = 0.0
    norm: Annotated[str, Field(exclude_if=lambda norm: not norm)] = ""  # in a union

    @property
    def title(self) -> str:
        return f"{self.norm}: {self.name}" if self.norm else self.name


class Arena:
    """A chunk of samples, and the worst that is known of each.

    Attributes:
        chances: Of a model whose answers are random, the share of draws that are right at each sample's worst point.
        findings: Signs that the model hides its gradient.
        doubts: Why the figure is unreliable, if it is.
        guides: What :func:`art_s2o.evaluation.guides.guides_of` found.
    """

    def __init__(self, subject: Subject, x: Tensor, y: Tensor, threat: ThreatModel, batch_size: int, seed: int) -> None:
        self.subject, self.x, self.y, self.threat, self.batch_size, self.seed = subject, x, y, threat, batch_size, seed
        self.clean_logits = torch.cat([subject.logits(part) for part in x.split(batch_size)])
        self.predictions = predict(self.clean_logits)
        self.correct = self.predictions == y
        self.robust = self.correct.clone()
        self.adversarial = x.clone()
        self.tallies: dict[str, Tally] = {}
        self.warnings, self.findings, self.doubts = list[str](), list[str](), list[str]()
        self.guides: dict[str, Forward] | None = None
        self.chances: Tensor | None = None
        self._tally = Tally("", True)

    def trial(self, indices: Tensor, eps: float | None = None) -> "Arena":
        """Some of these samples in an arena of their own, perhaps at another radius."""
        threat = self.threat if eps is None else self.threat.with_eps(eps)
        trial = Arena(
            self.subject, self.x[indices], self.y[indices], threat.at(indices, self.x), self.batch_size, self.seed
        )
        trial.guides = self.guides
        if self.chances is not None:
            trial.take_as_random()
        return trial

    def ball(self, indices: Tensor, scale: float = 1.0) -> Ball:
        """Around those samples, in the layout that the model runs fastest on."""
        return self.threat.at(indices, self.x).around(self.inputs(indices), scale)

    def _verify(self, indices: Tensor, points: Tensor) -> Verdict:
        return verify(self.subject.logits, self.threat.at(indices, self.x), self.x[indices], self.y[indices], points)

    def chances_at(self, indices: Tensor, points: Tensor, draws: int) -> Tensor:
        """The share of fresh draws on which each sample's point is classified correctly."""
        rows = torch.arange(len(indices), device=indices.device).repeat(draws)
        right = [~self._verify(indices[part], points[part]).fooled for part in rows.split(self.batch_size)]
        return torch.cat(right).reshape(draws, -1).float().mean(0)

    def take_as_random(self) -> None:
        """From now on a sample's verdict is that of most draws, and its worst point on average is kept."""
        self.chances = self.chances_at(torch.arange(len(self.x), device=self.x.device), self.x, DRAWS_TO_CHOOSE)
        self.correct = self.chances > 0.5
        self.robust = self.correct.clone()

    def open_samples(self) -> Tensor:
        """Those on which an attack can still lower the figure."""
        return self.survivors() if self.chances is None else self.chances.nonzero()[:, 0]

    def survivors(self) -> Tensor:
        return self.robust.nonzero()[:, 0]

    def batches(self, indices: Tensor) -> tuple[Tensor, ...]:
        return indices.split(self.batch_size) if len(indices) else ()

    def inputs(self, indices: Tensor) -> Tensor:
        return self.subject.prepared.arrange(self.x[indices])

    @contextmanager
    def stage(self, name: str, survivors_only: bool = True) -> Iterator[None]:
        """Book the block's passes, time and successes under ``name``."""
        subject, start = self.subject, time.perf_counter()
        tally = self._tally = self.tallies.setdefault(name, Tally(name, survivors_only))
        forward, backward, robust = subject.forward_passes, subject.backward_passes, int(self.robust.sum())
        yield
        newly_broken = robust - int(self.robust.sum())
        tally.newly_broken += newly_broken
        tally.broken = tally.newly_broken if survivors_only else tally.broken
        tally.forward_passes += subject.forward_passes - forward
        tally.backward_passes += subject.backward_passes - backward
        tally.seconds += time.perf_counter() - start

    def submit(self, indices: Tensor, candidates: Tensor) -> None:
        """Record the candidates that fool the model."""
        if not len(indices):
            return
        x = self.x[indices]
        if not isinstance(candidates, Tensor) or candidates.shape != x.shape:
            found = tuple(candidates.shape) if isinstance(candidates, Tensor) else type(candidates).__name__
            raise ValueError(f"the attack {self._tally.name} returned {found} for inputs of shape {tuple(x.shape)}")
        candidates = candidates.detach().to(x)
        allowed, predictions, fooled = self._verify(indices, candidates)
        self._tally.rejected += int((~allowed).sum())
        better = fooled & self.robust[indices]
        if self.chances is not None:
            chances = self.chances_at(indices, candidates, DRAWS_TO_CHOOSE)
            lowest = self.chances.scatter_reduce(0, indices, chances.masked_fill(~allowed, 1), "amin")
            fooled, better, self.chances = allowed & (chances <= 0.5), allowed & (chances == lowest[indices]), lowest
        self._tally.broken += int((fooled & self.correct[indices]).sum())
        new = better.nonzero()[:, 0]
        # A sample can come several times, once per target: keep one whole candidate.
        chosen = torch.full_like(self.y, -1).scatter_reduce(0, indices[new], new, "amax")
        samples = (chosen >= 0).nonzero()[:, 0]
        self.adversarial[samples], self.predictions[samples] = candidates[chosen[samples]], predictions[chosen[samples]]
        self.robust[indices[fooled]] = False

    def run(self, name: str, attack: Attack, *, survivors_only: bool, model: Forward | None = None) -> None:
        with self.stage(name, survivors_only):
            everyone = self.chances is None and not survivors_only
            for batch in self.batches(self.correct.nonzero()[:, 0] if everyone else self.open_samples()):
                run = within(attack, self.threat.at(batch, self.x))
                self.submit(batch, run(model or self.subject.quick, self.x[batch], self.y[batch]))
