"""Epochs: feeding the update, making each epoch's record, and letting callbacks read it, add to it and stop the run."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from art_s2o.attacks import Attack
from art_s2o.data.arrays import hard
from art_s2o.data.batches import Batches, Shard
from art_s2o.data.samples import Samples
from art_s2o.network import members_of, training
from art_s2o.support import hardware
from art_s2o.support.errors import NonFiniteLoss
from art_s2o.support.group import ALONE, Group
from art_s2o.support.randomness import derive, reseed, resolve_seed, seeded
from art_s2o.support.store import State, Weights
from art_s2o.threat import ThreatModel
from art_s2o.training.criterion import Criterion
from art_s2o.training.objectives import Objective, create_objective
from art_s2o.training.plugin import Context, Plugin
from art_s2o.training.plugins import find_plugins
from art_s2o.training.schedule import Schedule, Scheduler
from art_s2o.training.settings import Training
from art_s2o.training.shortcuts import cpu
from art_s2o.training.update import Update

Epoch = dict[str, Any]  # one epoch's record
Callback = Callable[[Epoch], object]

_READ_EVERY = 20
_PROBE_SIZE = 256


@dataclass
class Progress:
    """Where training stands. With the weights and the optimiser, it is all that resuming needs."""

    history: list[Epoch] = field(default_factory=list)
    batches_done: int = 0
    sums: Tensor = field(default_factory=lambda: torch.zeros(()))  # of each figure, and last the count of samples
    seconds: float = 0.0
    probe: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    best: Epoch | None = None
    best_weights: Weights | None = None
    peak: Epoch | None = None
    peak_weights: Weights | None = None
    stopped: str | None = None

    @property
    def batch_size(self) -> int:
        """For passes between epochs."""
        return max(len(self.probe[0][1]), 64)

    def first_samples(self) -> Samples:
        """The first few hundred that were trained on."""
        return Samples(*map(torch.cat, zip(*self.probe, strict=True))).first(_PROBE_SIZE)  # type: ignore[arg-type]


def _is_true(answer: Any) -> bool:
    """True, also as NumPy or torch gives it. A number, such as ``file.write`` returns, is no answer."""
    return (answer.item() if getattr(answer, "shape", None) in ((), (1,)) else answer) is True


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn an allocator's message into one line with the cure."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not hardware.out_of_memory(error):
            raise
        raise torch.OutOfMemoryError(
            "training ran out of memory. Halve batch_size and double accumulate, which keeps the samples per update"
        ) from error


class Loop:
    """Trains ``model`` in place.

    Every random draw is seeded from (seed, epoch, batch), so there is no generator state to save, a second ``fit``
    goes on with fresh draws, and the caller's generators are left alone.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        threat: ThreatModel,
        settings: Training,
        num_classes: int,
        objective: Objective | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        attack: Attack | None = None,
        plugins: Sequence[str | type[Plugin]] | None = None,
        group: Group = ALONE,
    ) -> None:
        """``objective`` and ``plugins`` stand in for those that the settings name."""
        self.model, self.threat, self.group, self.seed = (
            model,
            threat,
            group,
            group.gather(resolve_seed(settings.seed))[0],
        )
        group.copy_from_first(list(model.state_dict().values()))
        objective = objective or create_objective(settings.method, settings.beta, settings.method_args)
        self.context = Context(model, members_of(model), objective, threat, num_classes, self.seed, group)
        kinds = find_plugins(plugins or settings.plugins, settings)
        self.plugins = {key: kind(settings.part(kind.Settings), self.context) for key, kind in kinds.items()}
        criterion = Criterion(loss, settings.label_smoothing)
        self.update = Update(self.context, optimizer, settings, self.plugins, criterion, attack)
        self.progress, self.last_epoch, self._accumulate = Progress(), 0, settings.accumulate
        self._keep_heap = settings.shortcuts and hardware.describe(self.update.device).is_host
        self.shortcuts: str | None = None
        self._restore: Callable[[], None] = lambda: None
        self._scheduler: Scheduler = None
        self._origin = (0, 0)  # the epochs and updates that were done before the scheduler began

    @property
    def result(self) -> nn.Module:
        """The model that is validated and kept: the weight average if there is one."""
        return self.model if self.context.average is None else self.context.average

    def stop(self, reason: str) -> None:
        """End training after this epoch."""
        self.progress.stopped = self.progress.stopped or reason

    def restart(self, optimizer: torch.optim.Optimizer, scheduler: Scheduler) -> None:
        """Get ready for another fit from the model's present weights.

        The history and the random stream go on, and so does a scheduler that is given again. A new one starts anew.
        """
        spent = scheduler is None or (scheduler is self._scheduler and hasattr(scheduler, "step_update"))
        if spent and self.progress.history and not any(group["lr"] for group in optimizer.param_groups):
            raise ValueError("the last fit ended at a learning rate of 0; pass a new scheduler, or set a rate")
        if scheduler is not self._scheduler:
            self._scheduler, self._origin = scheduler, (len(self.progress.history), self.update.count)
        self.progress = Progress(history=self.progress.history)
        self.update.optimizer, self.update.started = optimizer, False

    @explaining_memory()
    def fit(
        self,
        batches: Batches,
        last_epoch: int,
        *,
        scheduler: Scheduler = None,
        monitors: Sequence[Callback] = (),
        callbacks: Sequence[Callback] = (),
        after_update: Callable[[], None] = lambda: None,
        show_progress: bool = True,
    ) -> None:
        """Train until ``last_epoch`` epochs are done in all, or something stops the run.

        Args:
            monitors: Callbacks that complete each epoch's record before it is filed. Their time counts as the epoch's.
            callbacks: Each gets the filed record, and stops training by returning True.
            after_update: Called whenever :meth:`state_dict` is one to resume from.
        """
        progress, length, self.last_epoch = self.progress, batches.length, last_epoch
        epochs = last_epoch - len(progress.history)
        schedule = Schedule(scheduler, length and epochs * math.ceil(length / self._accumulate), self._origin)
        bar = tqdm(
            total=length and last_epoch * length,
            initial=len(progress.history) * (length or 0) + progress.batches_done,
            unit="batch",
            disable=not show_progress or self.group.rank > 0,
            mininterval=1,
            smoothing=0.05,
        )
        with bar, seeded(self.seed), training(self.model), cpu.kept_heap() if self._keep_heap else nullcontext():
            while len(progress.history) < last_epoch and not progress.stopped:
                bar.set_description(f"epoch {len(progress.history) + 1}/{last_epoch}", refresh=False)
                for count in self._epoch(batches, schedule):
                    bar.update(count)
                    if (line := self.update.shortcuts()) != self.shortcuts and not bar.disable:
                        bar.write(line, sys.stderr)
                    self.shortcuts = line
                    after_update()
                self.check_finite()
                schedule.after_epoch(record := self._conclude(monitors))
                shown = {key: value for key, value in record.items() if key == "loss" or "valid" in key}
                bar.set_postfix({key.removesuffix("_accuracy"): value for key, value in shown.items()})
                if any(self.group.gather(True in [_is_true(callback(record)) for callback in callbacks])):
                    self.stop("a callback asked to stop")
        self.update.optimizer.zero_grad()

    def _steps(self, batches: Batches) -> Iterator[list[Shard]]:
        epoch = len(self.progress.history)
        shards = batches.epoch(self.seed, epoch, self.progress.batches_done)
        while True:
            reseed(derive(self.seed, epoch, self.progress.batches_done))  # the same on every rank
            if not (step := list(islice(shards, self._accumulate))):
                return
            reseed(derive(self.seed, epoch, self.progress.batches_done, self.group.rank))
            yield step

    def _epoch(self, batches: Batches, schedule: Schedule) -> Iterator[int]:
        progress, clock = self.progress, time.perf_counter()
        progress.sums = progress.sums.to(self.update.device)
        for index, shards in enumerate(self._steps(batches)):
            first = shards[0]
            if index == 0:
                with seeded(self.seed):
                    self.update.prepare(
                        first.x, first.target, batches.samples, keep_precision=progress.batches_done > 0
                    )
                self._restore = self.update.snapshot()
            if sum(len(y) for _, y in progress.probe) < _PROBE_SIZE:
                progress.probe += self.group.gather((first.x.cpu().contiguous(), hard(first.target).cpu()))
            done = progress.batches_done + len(shards)
            figures = self.update(shards, len(progress.history) + (done / batches.length if batches.length else 1))
            size = sum(shard.batch_size for shard in shards)
            progress.sums = progress.sums + size * nn.functional.pad(figures, (0, 1), value=1)
            progress.batches_done = done
            schedule.after_update(self.update.count)
            if index % _READ_EVERY == 0:
                self.check_finite(weights=False)
            progress.seconds, clock = progress.seconds + time.perf_counter() - clock, time.perf_counter()
            yield len(shards)
        if progress.batches_done == 0:
            raise ValueError("there is no data: the loader gave no batch (a one-pass iterator is spent after an epoch)")

    def check_finite(self, weights: bool = True) -> None:
        """Go back to the start of the epoch and raise, if training has diverged."""
        tensors = [self.progress.sums.to(self.update.device), *(self.model.parameters() if weights else ())]
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            self._restore()
            raise NonFiniteLoss(
                f"the loss or the weights became non-finite in epoch {len(self.progress.history) + 1}. "
                "The last good weights are kept; lower the learning rate or set clip_grad"
            )

    def _conclude(self, monitors: Sequence[Callback]) -> Epoch:
        progress, clock = self.progress, time.perf_counter()
        means = dict(zip(self.update.figures, (progress.sums[:-1] / progress.sums[-1]).tolist(), strict=True))
        record = {"epoch": len(progress.history) + 1, **means, "lr": float(self.update.optimizer.param_groups[0]["lr"])}
        for monitor in monitors:
            monitor(record)
        record["seconds"] = progress.seconds + time.perf_counter() - clock
        record |= {"stopped": progress.stopped} if progress.stopped else {}
        progress.history.append(record)
        progress.batches_done, progress.sums, progress.seconds = 0, torch.zeros(()), 0.0
        return record

    def state_dict(self) -> State:
        return self.update.state_dict() | {"progress": dict(vars(self.progress))}

    def load_state_dict(self, state: State) -> None:
        self.update.load_state_dict(state)
        self.progress = Progress(**state["progress"])
