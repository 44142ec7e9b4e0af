"""Training into a run folder, which the same call resumes."""

import math
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from art_s2o import distributed, store
from art_s2o.data.arrays import as_inputs
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.samples import Samples
from art_s2o.network import training
from art_s2o.randomness import seeded
from art_s2o.runs import saving
from art_s2o.runs.folder import Run, has_progress
from art_s2o.runs.optimization import create_optimizer, create_scheduler
from art_s2o.runs.splits import Seen
from art_s2o.runs.start import start
from art_s2o.settings import Recipe
from art_s2o.training import Callback, Loop, monitor
from art_s2o.training.loop import explaining_memory
from art_s2o.training.shortcuts import why_not_compiled


@dataclass
class _Job:
    run: Run
    loop: Loop
    batches: ShuffledBatches
    validation: Samples | None
    seen: Seen | None
    scheduler: Any
    updates: int


@explaining_memory()
def _set_up(recipe: Recipe, folder: Path | None, device: torch.device) -> _Job:
    first = start(recipe, folder)
    run, model, recipe = first.run, first.model, first.run.recipe
    batches = ShuffledBatches(
        first.training,
        recipe.batch_size,
        run.threat,
        device,
        crop=recipe.crop,
        flip=recipe.flip,
        extra=first.extra,
        extra_share=recipe.extra_share,
    )
    for module in model.modules() if recipe.norm_momentum else ():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = recipe.norm_momentum
    optimizer = create_optimizer(model.to(device), recipe)
    loop = Loop(model, optimizer, run.threat, recipe, run.data["num_classes"])
    s2o = loop.update.learners[0].s2o
    variant = vars(s2o.variant) if s2o.alpha and s2o.form == "laplace" else recipe.laplace
    run.recipe = recipe.model_copy(update={"alpha": s2o.alpha, "laplace": variant})
    x, y = first.training.take(torch.arange(min(4, len(first.training))))
    with seeded(recipe.seed):
        loop.update.prepare(as_inputs(x, run.threat, device), y.to(device))
    updates = recipe.epochs * math.ceil((batches.length or 0) / recipe.accumulate)
    validation = first.validation and first.validation.resident(torch.device("cpu"))
    return _Job(run, loop, batches, validation, first.seen, create_scheduler(optimizer, recipe, updates), updates)


def plan(recipe: Recipe, device: torch.device, folder: Path | None = None) -> Run:
    """The run that ``recipe`` would start or resume, with its data and model checked. Writes nothing."""
    return _set_up(recipe, folder, device).run


def _check_same(run: Run, stored: Run) -> None:
    for name, value in run.recipe.model_dump().items():
        old = getattr(stored.recipe, name)
        if old != value and not (name in ("data", "extra_data") and old and value):  # data may move
            raise ValueError(
                f"{run.folder} holds a different run, with {name}={old!r} and not {value!r}; use another --out, "
                f"or go on with that one: {run.command}"
            )
    if stored.data != run.data:
        raise ValueError(f"{run.folder} holds a run on different data; use another --out")
    if edited := [name for name, code in stored.code.items() if run.code[name] != code]:
        raise ValueError(
            f"{run.folder} holds a different run: the module of {edited[0]} has been edited since. "
            "Use another --out, or undo the edit"
        )


def _claim(job: _Job) -> None:
    """Start the run in its folder, or make sure that the run which is there is this one.

    A run that has saved nothing, as when memory ran out in its first update, gives way.
    """
    run = job.run
    if has_progress(run.folder):
        _check_same(run, stored := Run.open(run.folder))
        run.finished, run.versions, run.shortcuts = stored.finished, stored.versions, stored.shortcuts
    else:
        run.save()
    if job.seen is not None:
        job.seen.save(run)


def _resume(job: _Job, saver: saving.Saver, faults: Sequence[str]) -> None:
    if (state := saving.last_good_state(job.run)) is None:
        if job.run.finished:
            raise ValueError(f"{faults[0]}, and there is no checkpoint to restore it from")
        return
    job.loop.load_state_dict(state)
    job.scheduler.step_update(job.loop.update.count)
    if job.loop.progress.history and faults:
        warnings.warn(f"{faults[0]}; it is restored from the checkpoint", stacklevel=2)
        saver.write_results()


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Note Ctrl-C and SIGTERM, so that the loop can save first. A second signal acts at once."""
    asked = threading.Event()

    def note(*_: object) -> None:
        if asked.is_set() and distributed.world_size() == 1:  # torchrun repeats a signal that the terminal sent too
            raise KeyboardInterrupt
        asked.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in signals}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def train(
    recipe: Recipe,
    out: store.StrPath,
    *,
    device: str | torch.device | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Run:
    """Run ``recipe`` in the folder ``out``, going on from its checkpoint if it has one."""
    folder, device = Path(out), distributed.choose_device(device)
    store.check_free(folder, "run.json", "a run")
    distributed.join(device)
    job = _set_up(recipe, folder, device)
    with ExitStack() as stack:
        if distributed.rank() == 0:
            stack.enter_context(store.locked(folder))
            _claim(job)
        mine = job.run.finished, list(saving.faults(job.run)) if distributed.rank() == 0 else []
        job.run.finished, faults = distributed.gather(mine)[0]
        if job.run.finished and not faults:
            return job.run
        saver = saving.Saver(job.run, job.loop, stack.enter_context(_deferred_interrupts()))
        _resume(job, saver, faults)
        job.loop.fit(
            job.batches,
            recipe.epochs,
            validation=job.validation,
            scheduler=job.scheduler,
            callbacks=[saver.after_epoch, *callbacks],
            after_update=saver.after_update,
            on_shortcuts=saver.on_shortcuts,
            show_progress=progress,
        )
        job.run.finished = True
        if distributed.rank() == 0:
            job.run.save()
            job.run.previous_checkpoint.unlink(missing_ok=True)
    return job.run


def estimate(recipe: Recipe, device: str | torch.device | None = None) -> tuple[Run, float]:
    """The run that ``recipe`` would start and the seconds it would take, from a few timed updates. Writes nothing."""
    device = distributed.choose_device(device)
    distributed.join(device)
    job = _set_up(recipe, None, device)
    loop, times = job.loop, list[float]()
    with explaining_memory(), seeded(recipe.seed), training(loop.model):
        group = [next(job.batches.epoch(recipe.seed, 0, 0))] * recipe.accumulate
        while len(times) < (2 if why_not_compiled(loop.model, recipe) else 5) or (
            sum(times[1:]) < 2 and len(times) < 20
        ):
            clock = time.perf_counter()
            loop.update(group, recipe.epochs).tolist()
            times.append(distributed.gather(time.perf_counter() - clock)[0])
    seconds = times[0] + min(times[1:]) * job.updates
    if job.validation is not None:
        part, clock = job.validation.first(recipe.batch_size), time.perf_counter()
        monitor.accuracies(loop.model, part, loop.threat, recipe.validation_steps, recipe.batch_size)
        rounds = math.ceil(recipe.epochs / recipe.validation_interval)
        seconds += (time.perf_counter() - clock) * rounds * len(job.validation) / len(part)
    job.run.shortcuts = loop.update.shortcuts()
    return job.run, seconds
