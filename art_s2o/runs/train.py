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

import torch

from art_s2o.data.arrays import as_inputs
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.samples import Samples
from art_s2o.network import training
from art_s2o.recipes.resuming import continued
from art_s2o.recipes.settings import Recipe
from art_s2o.runs import saving
from art_s2o.runs.folder import Run, has_progress
from art_s2o.runs.optimization import create_optimizer, create_scheduler
from art_s2o.runs.splits import Seen
from art_s2o.runs.start import start
from art_s2o.support import store
from art_s2o.support.group import ALONE, Group, join
from art_s2o.support.hardware import DeviceLike
from art_s2o.support.randomness import seeded
from art_s2o.training import Callback, Loop, monitors, validation
from art_s2o.training.loop import explaining_memory
from art_s2o.training.schedule import Scheduler
from art_s2o.training.shortcuts.status import why_not_compiled


@dataclass
class _Job:
    run: Run
    loop: Loop
    batches: ShuffledBatches
    validation: Samples | None
    seen: Seen | None
    scheduler: Scheduler
    updates: int


@explaining_memory()
def _set_up(recipe: Recipe, folder: Path | None, device: torch.device, group: Group = ALONE) -> _Job:
    first = start(recipe, folder)
    run, model, recipe = first.run, first.model, first.run.recipe
    options = recipe.model_dump(include={"batch_size", "crop", "flip", "extra_share", "min_epoch", "balance"})
    batches = ShuffledBatches(
        first.training, threat=run.threat, device=device, extra=first.extra, group=group, **options
    )
    for module in model.modules() if recipe.norm_momentum else ():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = recipe.norm_momentum
    optimizer = create_optimizer(model.to(device), recipe)
    loop = Loop(model, optimizer, run.threat, recipe, run.data.num_classes, group=group)
    for plugin in loop.plugins.values():  # with their defaults, so that a change of one leaves this run alone
        run.recipe = run.recipe.model_copy(update=plugin.settings.model_dump(mode="json"))
    x, y = first.training.take(torch.arange(min(4, len(first.training))))
    with seeded(recipe.seed):
        loop.update.prepare(as_inputs(x, run.threat, device), y.to(device), batches.samples)
    updates = recipe.epochs * math.ceil((batches.length or 0) / recipe.accumulate)
    held_out = first.validation and first.validation.resident(torch.device("cpu"))
    return _Job(run, loop, batches, held_out, first.seen, create_scheduler(optimizer, recipe, updates), updates)


def plan(recipe: Recipe, device: torch.device, folder: Path | None = None) -> Run:
    """The run that ``recipe`` would start or resume, with its data and model checked. Writes nothing."""
    return _set_up(recipe, folder, device).run


def _claim(job: _Job) -> None:
    """Start the run in its folder. A run that has saved nothing, as when memory ran out at once, gives way."""
    if not has_progress(job.run.folder):
        job.run.write()
    elif (stored := Run.open(job.run.folder)).data == job.run.data:  # another command may have begun it meanwhile
        continued(job.run.recipe, stored.recipe, None, True, stored.folder, "use another --out")
        job.run.finished = stored.finished
    else:
        raise ValueError(f"{stored.folder} holds a run on different data; use another --out")
    if job.seen is not None:
        job.seen.save(job.run)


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
def _deferred_interrupts(group: Group) -> Iterator[threading.Event]:
    """Note Ctrl-C and SIGTERM, so that the loop can save first. A second signal acts at once."""
    asked = threading.Event()

    def note(*_: object) -> None:
        if asked.is_set() and group.size == 1:  # torchrun repeats a signal that the terminal sent too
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
    device: DeviceLike = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Run:
    """Train ``recipe`` into the folder ``out``, going on from its checkpoint if it has one, and give the run.

    Args:
        recipe: From :func:`art_s2o.recipes.load_recipe`.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        callbacks: Each gets every epoch's record, and stops training by returning True.
        progress: Show a progress bar.
    """
    store.check_free(folder := Path(out), "run.json", "a run")
    device, group = join(device)
    job = _set_up(recipe, folder, device, group)
    with ExitStack() as stack:
        if group.rank == 0:
            stack.enter_context(store.locked(folder))
            _claim(job)
        mine = job.run.finished, list(saving.faults(job.run)) if group.rank == 0 else []
        job.run.finished, faults = group.gather(mine)[0]
        if job.run.finished and not faults:
            return job.run
        saver = saving.Saver(job.run, job.loop, stack.enter_context(_deferred_interrupts(group)))
        _resume(job, saver, faults)
        job.loop.fit(
            job.batches,
            job.run.recipe.epochs,
            monitors=monitors.monitors(job.loop, job.run.recipe, job.validation),
            scheduler=job.scheduler,
            callbacks=[saver.after_epoch, *callbacks],
            after_update=saver.after_update,
            show_progress=progress,
        )
        job.run.finished = True
        if group.rank == 0:
            job.run.save_history(job.loop.progress.history)
            job.run.write()
            job.run.previous_checkpoint.unlink(missing_ok=True)
    return job.run


def estimate(recipe: Recipe, device: DeviceLike = None) -> tuple[Run, float]:
    """The run that ``recipe`` would start and the seconds it would take, from a few timed updates. Writes nothing."""
    device, group = join(device)
    job = _set_up(recipe, None, device, group)
    loop, times = job.loop, list[float]()
    with explaining_memory(), seeded(recipe.seed), training(loop.model):
        shards = [next(job.batches.epoch(recipe.seed, 0, 0))] * recipe.accumulate
        while len(times) < (2 if why_not_compiled(loop.model, recipe) else 5) or (
            sum(times[1:]) < 2 and len(times) < 20
        ):
            clock = time.perf_counter()
            loop.update(shards, recipe.epochs).tolist()
            times.append(group.gather(time.perf_counter() - clock)[0])
    seconds = times[0] + min(times[1:]) * job.updates
    if job.validation is not None:
        part, clock = job.validation.first(job.run.recipe.batch_size), time.perf_counter()
        validation.accuracies(loop.model, part, loop.threat, recipe.validation_steps, len(part))
        rounds = math.ceil(recipe.epochs / recipe.validation_interval)
        seconds += (time.perf_counter() - clock) * rounds * len(job.validation) / len(part)
    job.run.shortcuts = loop.update.shortcuts()
    return job.run, seconds
