"""Epochs: feeding the update, validating, keeping the best weights, and knowing when to stop."""

import copy
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from art_s2o import distributed, hardware
from art_s2o.attacks import Attack
from art_s2o.data.arrays import hard
from art_s2o.data.batches import Batches, Shard
from art_s2o.data.samples import Samples
from art_s2o.errors import NonFiniteLoss
from art_s2o.network import autocast, training
from art_s2o.randomness import derive, reseed, resolve_seed, seeded
from art_s2o.settings import Training
from art_s2o.threat import ThreatModel
from art_s2o.training import cpu, monitor
from art_s2o.training.objectives import Objective, create_objective
from art_s2o.training.schedule import Schedule
from art_s2o.training.update import Update

Record = dict[str, Any]
Callback = Callable[[Record], Any]
Weights = dict[str, Tensor]

_READ_EVERY = 20
_PROBE_SIZE, _FEWEST_PROBED = 256, 64


@dataclass
class Progress:
    """Where training stands. With the weights and the optimiser, it is all that resuming needs."""

    history: list[Record] = field(default_factory=list)
    batches_done: int = 0
    sums: Tensor = field(default_factory=lambda: torch.zeros(4))
    seconds: float = 0.0
    probe: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    best: Record | None = None
    best_weights: Weights | None = None
    peak: Record | None = None
    peak_weights: Weights | None = None
    stopped: str | None = None


def _snapshot(model: nn.Module) -> Weights:
    return copy.deepcopy(dict(model.state_dict()))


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
        *,
        objective: Objective | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        attack: Attack | None = None,
    ) -> None:
        self.model, self.threat, self.settings = model, threat, settings
        self.seed = distributed.gather(resolve_seed(settings.seed))[0]
        distributed.copy_from_first(list(model.state_dict().values()))
        objective = objective or create_objective(settings.method, settings.beta)
        self.update = Update(model, optimizer, threat, settings, objective, num_classes, loss, attack)
        self.progress = Progress()
        self.shortcuts: str | None = None
        self._scheduler: Any = None
        self._origin = (0, 0)  # the epochs and updates that were done before the scheduler began

    @property
    def result(self) -> nn.Module:
        """The model that is validated and kept: the weight average if there is one."""
        return self.model if self.update.average is None else self.update.average.module

    def restart(self, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        """Get ready for another fit from the model's present weights.

        The history and the random stream go on, and so does a scheduler that is given again. A new one starts anew.
        """
        spent = scheduler is None or (scheduler is self._scheduler and hasattr(scheduler, "step_update"))
        if spent and self.progress.history and not any(group["lr"] for group in optimizer.param_groups):
            raise ValueError(
                "the last fit's schedule ended at a learning rate of 0; pass a new scheduler, or set a rate"
            )
        if scheduler is not self._scheduler:
            self._scheduler, self._origin = scheduler, (len(self.progress.history), self.update.count)
        self.progress = Progress(history=self.progress.history)
        self.update.optimizer = optimizer
        if self.update.average is not None:
            self.update.average.set(self.model)

    @explaining_memory()
    def fit(
        self,
        batches: Batches,
        last_epoch: int,
        *,
        validation: Samples | None = None,
        scheduler: Any = None,
        callbacks: Sequence[Callback] = (),
        after_update: Callable[[], None] | None = None,
        on_shortcuts: Callable[[str], None] | None = None,
        show_progress: bool = True,
    ) -> None:
        """Train until ``last_epoch`` epochs are done in all, or something stops the run.

        Args:
            callbacks: Each gets the record of every epoch, and stops training by returning True.
            after_update: Called whenever :meth:`state_dict` is one to resume from.
            on_shortcuts: Gets the line on the shortcuts after the first update, and again whenever it changes.
        """
        progress, length = self.progress, batches.length
        epochs = last_epoch - len(progress.history)
        schedule = Schedule(scheduler, length and epochs * math.ceil(length / self.settings.accumulate), self._origin)
        if validation is not None:
            validation = (
                validation.spaced(self.settings.validation_size) if self.settings.validation_size != 0 else None
            )
        if validation is not None:
            validation = validation.resident(self.update.device)
            validation.check(self.threat)
        elif self.settings.patience:
            raise ValueError("patience needs validation data to stop on")
        bar = tqdm(
            total=length and last_epoch * length,
            initial=len(progress.history) * (length or 0) + progress.batches_done,
            unit="batch",
            disable=not show_progress or distributed.rank() > 0,
            mininterval=1,
            smoothing=0.05,
        )
        keep_heap = self.settings.shortcuts and hardware.describe(self.update.device).is_host
        with bar, seeded(self.seed), training(self.model), cpu.kept_heap() if keep_heap else nullcontext():
            while len(progress.history) < last_epoch and not progress.stopped:
                bar.set_description(f"epoch {len(progress.history) + 1}/{last_epoch}", refresh=False)
                restore = self.update.snapshot()
                try:
                    for count in self._epoch(batches, schedule):
                        bar.update(count)
                        if (line := self.update.shortcuts()) != self.shortcuts:
                            self.shortcuts = line
                            if not bar.disable:
                                bar.write(line, sys.stderr)
                            if on_shortcuts:
                                on_shortcuts(line)
                        if after_update:
                            after_update()
                    self.check_finite()
                except NonFiniteLoss:
                    restore()
                    raise
                record = self._conclude(validation, len(progress.history) + 1 == last_epoch)
                schedule.after_epoch(record)
                bar.set_postfix(
                    {k.removesuffix("_accuracy"): v for k, v in record.items() if k == "loss" or "valid" in k}
                )
                if any(distributed.gather(True in [_is_true(callback(record)) for callback in callbacks])):
                    progress.stopped = progress.stopped or "a callback asked to stop"
        self.update.optimizer.zero_grad()

    def _groups(self, batches: Batches) -> Iterator[list[Shard]]:
        epoch = len(self.progress.history)
        shards = batches.epoch(self.seed, epoch, self.progress.batches_done)
        while True:
            reseed(derive(self.seed, epoch, self.progress.batches_done))  # the same on every rank
            if not (group := list(islice(shards, self.settings.accumulate))):
                return
            reseed(derive(self.seed, epoch, self.progress.batches_done, distributed.rank()))
            yield group

    def _epoch(self, batches: Batches, schedule: Schedule) -> Iterator[int]:
        progress, clock = self.progress, time.perf_counter()
        progress.sums = progress.sums.to(self.update.device)
        for index, group in enumerate(self._groups(batches)):
            first = group[0]
            if index == 0:
                with seeded(self.seed):
                    self.update.prepare(first.x, first.target, keep_precision=progress.batches_done > 0)
            if sum(len(y) for _, y in progress.probe) < _PROBE_SIZE:
                progress.probe += distributed.gather((first.x.cpu().contiguous(), hard(first.target).cpu()))
            done = progress.batches_done + len(group)
            metrics = self.update(group, len(progress.history) + (done / batches.length if batches.length else 1))
            progress.sums += sum(shard.batch_size for shard in group) * nn.functional.pad(metrics, (0, 1), value=1)
            progress.batches_done = done
            schedule.after_update(self.update.count)
            if index % _READ_EVERY == 0:
                self.check_finite(weights=False)
            progress.seconds, clock = progress.seconds + time.perf_counter() - clock, time.perf_counter()
            yield len(group)
        if progress.batches_done == 0:
            raise ValueError("there is no data: the loader gave no batch (a one-pass iterator is spent after an epoch)")

    def check_finite(self, weights: bool = True) -> None:
        tensors = [self.progress.sums.to(self.update.device), *(self.model.parameters() if weights else ())]
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise NonFiniteLoss(
                f"the loss or the weights became non-finite in epoch {len(self.progress.history) + 1}. "
                "The last good weights are kept; lower the learning rate or set clip_grad"
            )

    def _conclude(self, validation: Samples | None, last: bool) -> Record:
        progress, settings, clock = self.progress, self.settings, time.perf_counter()
        loss, penalty, accuracy = (progress.sums[:3] / progress.sums[3]).tolist()
        record: Record = {
            "epoch": len(progress.history) + 1,
            "loss": loss,
            "s2o": penalty,
            "accuracy": accuracy,
            "lr": float(self.update.optimizer.param_groups[0]["lr"]),
        }
        batch_size = max(len(progress.probe[0][1]), 64)
        self._watch(record, last, batch_size)
        if validation is not None and (last or progress.stopped or record["epoch"] % settings.validation_interval == 0):
            clean, robust = monitor.accuracies(
                self.result, validation, self.threat, settings.validation_steps, batch_size
            )
            record |= {"validation_clean_accuracy": clean, "validation_robust_accuracy": robust}
            attack = self.threat, settings.validation_steps, batch_size
            record["train_robust_accuracy"] = monitor.accuracies(self.result, self._probe(), *attack)[1]
            record |= monitor.head_measures(self.result, validation, self.threat, len(progress.probe[0][1]))
            best = progress.best
            if best is None or (robust, clean) > (
                best["validation_robust_accuracy"],
                best["validation_clean_accuracy"],
            ):
                progress.best, progress.best_weights = record, _snapshot(self.result)
            elif (
                settings.patience
                and record["epoch"] - best["epoch"] >= settings.patience * settings.validation_interval
            ):
                progress.stopped = progress.stopped or f"no better robust accuracy since epoch {best['epoch']}"
        record["seconds"] = progress.seconds + time.perf_counter() - clock
        if progress.stopped:
            record["stopped"] = progress.stopped
        progress.history.append(record)
        progress.batches_done, progress.sums, progress.seconds = 0, torch.zeros(4), 0.0
        return record

    def _probe(self) -> Samples:
        x, y = map(torch.cat, zip(*self.progress.probe, strict=True))
        return Samples(x, y).first(_PROBE_SIZE)

    def _watch(self, record: Record, last: bool, batch_size: int) -> None:
        """Look at the first training samples for accuracy at chance and for catastrophic overfitting."""
        progress, one_step = self.progress, self.update.objective.one_step
        judge_chance = last or record["epoch"] == 5
        if not (one_step or judge_chance):
            return
        probe = self._probe()
        if not one_step:  # all of it would add a tenth to the time of a very short epoch
            probe = probe.first(max(_FEWEST_PROBED, int(progress.sums[3]) // 4))
        rough = not (one_step or any(learner.adversary.precision.update_off for learner in self.update.learners))
        with autocast(self.update.device, rough):
            clean, robust = monitor.accuracies(self.model, probe, self.threat, 5 if one_step else 0, batch_size)
        if judge_chance and monitor.at_chance(clean, probe.y):
            warnings.warn(
                f"{monitor.AT_CHANCE} after epoch {record['epoch']} ({clean:.0%} on clean training samples). "
                f"Check the units of eps ({self.threat}), or try eps_warmup, another learning rate or more epochs",
                stacklevel=2,
            )
        if not one_step:
            return
        record["probe_robust_accuracy"] = robust
        # A model that gives one answer to everything is "robust" on that class: no peak to fall from.
        if (progress.peak is None or robust >= progress.peak["probe_robust_accuracy"]) and not monitor.at_chance(
            clean, probe.y
        ):
            progress.peak, progress.peak_weights = record, _snapshot(self.result)
        elif (
            progress.peak
            and progress.peak_weights
            and monitor.has_collapsed(robust, progress.peak["probe_robust_accuracy"])
        ):
            progress.stopped = (
                f"catastrophic overfitting in epoch {record['epoch']}: accuracy under PGD fell from "
                f"{progress.peak['probe_robust_accuracy']:.0%} to {robust:.0%}. The weights of epoch "
                f"{progress.peak['epoch']} are kept; use more attack steps to train further"
            )
            for model in (self.model, self.result):
                model.load_state_dict(progress.peak_weights)
            warnings.warn(progress.stopped, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "average": None if self.result is self.model else self.result.state_dict(),
            **self.update.state_dict(),
            "progress": dict(vars(self.progress)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if state["average"] is not None:
            self.result.load_state_dict(state["average"])
        self.update.load_state_dict(state)
        self.progress = Progress(**state["progress"])
