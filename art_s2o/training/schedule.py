"""Stepping torch's and timm's learning-rate schedulers, each at the moment it expects."""

from collections.abc import Mapping
from typing import Any

from torch.optim import lr_scheduler

Scheduler = Any  # one of torch's or timm's, which share no base, or None


class Schedule:
    """A torch scheduler steps once per epoch, as in ART, unless it was built for every update.

    That is a ``CyclicLR``, or a ``OneCycleLR`` with enough steps left for the ``updates`` to come. timm's
    are told how far training is, counted from the epochs and updates in ``origin``.
    """

    def __init__(self, scheduler: Scheduler, updates: int | None, origin: tuple[int, int]) -> None:
        self._epochs_before, self._updates_before = origin
        self._timm = hasattr(scheduler, "step_update")
        if not (scheduler is None or hasattr(scheduler, "step")):
            raise ValueError(f"scheduler must be a torch or timm scheduler, not {type(scheduler).__name__}")
        self._scheduler = scheduler
        self._per_update = isinstance(scheduler, lr_scheduler.CyclicLR) or (
            isinstance(scheduler, lr_scheduler.OneCycleLR)
            and scheduler.total_steps - scheduler.last_epoch >= (updates or 0)
        )

    def after_update(self, updates_done: int) -> None:
        if self._timm:
            self._scheduler.step_update(updates_done - self._updates_before)
        elif self._per_update:
            self._scheduler.step()

    def after_epoch(self, record: Mapping[str, float]) -> None:
        scheduler = self._scheduler
        if scheduler is None or self._per_update:
            return
        mode = getattr(getattr(scheduler, "lr_scheduler", scheduler), "mode", None)
        metric = record["loss"] if mode != "max" else record.get("validation_robust_accuracy")
        if self._timm:
            scheduler.step(record["epoch"] - self._epochs_before, metric)
        elif not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step()
        elif metric is not None:
            scheduler.step(metric)
