"""One chunk of samples under attack, and the verdicts on them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from art_s2o.attacks import Attack
from art_s2o.evaluation.subject import Subject
from art_s2o.evaluation.verdict import predict, verify
from art_s2o.network import Forward
from art_s2o.threat import ThreatModel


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


class Arena:
    def __init__(self, subject: Subject, x: Tensor, y: Tensor, threat: ThreatModel, batch_size: int, seed: int) -> None:
        self.subject, self.x, self.y, self.threat, self.batch_size, self.seed = subject, x, y, threat, batch_size, seed
        self.clean_logits = torch.cat([subject.logits(part) for part in x.split(batch_size)])
        self.predictions = predict(self.clean_logits)
        self.correct = self.predictions == y
        self.robust = self.correct.clone()
        self.adversarial = x.clone()
        self.tallies: dict[str, Tally] = {}
        self.warnings: list[str] = []
        self._tally = Tally("", True)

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
        allowed, predictions, fooled = verify(self.subject.logits, self.threat, x, self.y[indices], candidates)
        self._tally.rejected += int((~allowed).sum())
        self._tally.broken += int(fooled.sum())
        new = (fooled & self.robust[indices]).nonzero()[:, 0]
        # A sample can come several times, once per target: keep one whole candidate.
        chosen = torch.full_like(self.y, -1).scatter_reduce(0, indices[new], new, "amax")
        samples = (chosen >= 0).nonzero()[:, 0]
        self.adversarial[samples], self.predictions[samples] = candidates[chosen[samples]], predictions[chosen[samples]]
        self.robust[samples] = False

    def run(self, name: str, attack: Attack, *, survivors_only: bool, model: Forward | None = None) -> None:
        with self.stage(name, survivors_only):
            for batch in self.batches((self.robust if survivors_only else self.correct).nonzero()[:, 0]):
                self.submit(batch, attack(model or self.subject.quick, self.x[batch], self.y[batch]))
