"""Training into a run folder, which the same call resumes."""

import math
import signal
import threading
import time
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
from art_s2o.data.sources import absolute, open_extra, open_split
from art_s2o.network import Normalized, load_weights, split_normalization, training
from art_s2o.randomness import seeded
from art_s2o.runs.folder import CHECKPOINT, Run, has_progress, is_run
from art_s2o.runs.optimization import create_optimizer, create_scheduler
from art_s2o.settings import Recipe
from art_s2o.training import Callback, Loop, monitor
from art_s2o.training.loop import explaining_memory
from art_s2o.training.shortcuts import why_not_compiled
from art_s2o.versions import package_versions

CHECKPOINT_SECONDS = 300
_PATHS = ("data", "extra_data", "init_weights")


@dataclass
class _Job:
    run: Run
    loop: Loop
    batches: ShuffledBatches
    validation: Samples | None
    scheduler: Any
    updates: int


def _resolve(recipe: Recipe) -> Recipe:
    if recipe.eps is None or recipe.data is None:
        raise ValueError(f"{'eps' if recipe.eps is None else 'data'} is not set; give it in the recipe or as a flag")
    paths = {name: absolute(path) for name in _PATHS if (path := getattr(recipe, name)) is not None}
    return recipe.model_copy(update=paths)


def split(samples: Samples, recipe: Recipe) -> tuple[Samples, Samples | None]:
    """Hold out the same validation samples for every seed, and never more than a fifth."""
    held = min(len(samples) // 5, len(samples) if recipe.validation_size is None else recipe.validation_size)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    kept = order[held:][: recipe.train_size]
    return samples.subset(kept.sort().values), samples.subset(order[:held]) if held else None


@explaining_memory()
def _set_up(recipe: Recipe, folder: Path, device: torch.device, resuming: bool = False) -> _Job:
    recipe = _resolve(recipe)
    assert recipe.data is not None
    shape = None if recipe.image_size is None else (3, recipe.image_size, recipe.image_size)
    samples, classes = open_split(recipe.data, "train", shape)
    if shape is not None and samples.shape[1:] != shape[1:]:
        raise ValueError(f"image_size applies to folders of images, and these data are arrays of shape {samples.shape}")
    extra = None if recipe.extra_data is None else open_extra(recipe.extra_data, samples.shape, classes)
    num_classes = len(classes) if classes else samples.num_classes
    if num_classes < 2:
        raise ValueError(f"{recipe.data} has only one class")
    if extra is not None and extra.num_classes > num_classes:
        raise ValueError(f"the extra data have {extra.num_classes} classes, and the training data {num_classes}")
    data = {
        "shape": list(samples.shape),
        "num_classes": num_classes,
        "classes": classes,
        "fingerprint": [part.fingerprint() for part in (samples, extra) if part is not None],
    }
    run = Run(folder, recipe, data, package_versions())
    samples, validation = split(samples, recipe)
    batches = ShuffledBatches(
        samples,
        recipe.batch_size,
        run.threat,
        device,
        crop=recipe.crop,
        flip=recipe.flip,
        extra=extra,
        extra_share=recipe.extra_share,
    )
    model = run.build_model(recipe.pretrained)
    if isinstance(model, Normalized) and recipe.mean is None:
        statistics = {"mean": model.mean.flatten().tolist(), "std": model.std.flatten().tolist()}
        run.recipe = recipe.model_copy(update=statistics)
    if recipe.init_weights is not None and not resuming:
        source = recipe.init_weights
        load_weights(model, Run.open(source).weights() if is_run(source) else source)
    for module in model.modules() if recipe.norm_momentum else ():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = recipe.norm_momentum
    optimizer = create_optimizer(model.to(device), recipe)
    loop = Loop(model, optimizer, run.threat, recipe, num_classes)
    s2o = loop.update.learners[0].s2o
    variant = vars(s2o.variant) if s2o.alpha and s2o.form == "laplace" else recipe.laplace
    run.recipe = run.recipe.model_copy(update={"alpha": s2o.alpha, "laplace": variant})
    x, y = samples.take(torch.arange(min(4, len(samples))))
    with seeded(recipe.seed):
        loop.update.prepare(as_inputs(x, run.threat, device), y.to(device))
    updates = recipe.epochs * math.ceil((batches.length or 0) / recipe.accumulate)
    return _Job(run, loop, batches, validation, create_scheduler(optimizer, recipe, updates), updates)


def plan(recipe: Recipe, device: torch.device) -> Run:
    """The run that ``recipe`` would start, with its data and model checked. Writes nothing."""
    return _set_up(recipe, Path(), device).run


def _as_begun(recipe: Recipe, folder: Path) -> Recipe:
    """A run keeps its ``amp`` and ``compile`` unless they are given. If it has none, they follow each device."""
    if not has_progress(folder):
        return recipe
    begun = Run.open(folder).recipe
    return recipe.model_copy(update={n: getattr(begun, n) for n in ("amp", "compile") if getattr(recipe, n) is None})


def _claim(run: Run) -> None:
    """Start ``run`` in its folder, or make sure that the run which is there is this one.

    A run that has saved nothing, as when memory ran out in its first update, gives way.
    """
    if not has_progress(run.folder):
        run.save()
        return
    stored = Run.open(run.folder)
    for name, value in run.recipe.model_dump(exclude={"data", "extra_data"}).items():
        if (old := getattr(stored.recipe, name)) != value:
            raise ValueError(
                f"{run.folder} holds a different run, with {name}={old!r} and not {value!r}; use another --out"
            )
    if stored.data != run.data:
        raise ValueError(f"{run.folder} holds a run on different data; use another --out")
    run.finished, run.versions, run.shortcuts = stored.finished, stored.versions, stored.shortcuts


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


class _Saver:
    """Writes the files for people first and the checkpoint last: a kill in between only repeats some work."""

    def __init__(self, job: _Job, interrupted: threading.Event) -> None:
        self._run, self._loop, self._interrupted = job.run, job.loop, interrupted
        self._saved_at = time.monotonic()

    def _checkpoint(self) -> None:
        self._loop.check_finite()
        if distributed.rank() == 0:
            store.write_state(self._run.checkpoint, self._loop.state_dict())
        self._saved_at = time.monotonic()

    def on_shortcuts(self, line: str) -> None:
        self._run.shortcuts = line
        if distributed.rank() == 0:
            self._run.save()

    def after_update(self) -> None:
        # Ranks have to agree on stopping, which makes them wait for each other: they ask only now and then.
        if (distributed.world_size() == 1 or self._loop.update.count % 20 == 0) and any(
            distributed.gather(self._interrupted.is_set())
        ):
            self._checkpoint()
            raise KeyboardInterrupt
        if time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._checkpoint()

    def after_epoch(self, record: dict[str, Any]) -> None:
        progress, net = self._loop.progress, split_normalization(self._loop.result)[0]
        if distributed.rank() == 0:
            store.write_weights(self._run.folder / "last.safetensors", net.state_dict())
            if progress.best is record and progress.best_weights is not None:
                prefix = "" if net is self._loop.result else "net."
                weights = {key.removeprefix(prefix): value for key, value in progress.best_weights.items()}
                store.write_weights(self._run.folder / "best.safetensors", weights)
            self._run.save_history(progress.history)
        self._checkpoint()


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
    job = _set_up(_as_begun(recipe, folder), folder, device, resuming=(folder / CHECKPOINT).exists())
    with ExitStack() as stack:
        if distributed.rank() == 0:
            stack.enter_context(store.locked(folder))
            _claim(job.run)
        if distributed.gather(job.run.finished)[0]:
            return job.run
        if job.run.checkpoint.exists():
            job.loop.load_state_dict(store.read_state(job.run.checkpoint))
            job.scheduler.step_update(job.loop.update.count)
        saver = _Saver(job, stack.enter_context(_deferred_interrupts()))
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
    return job.run


def estimate(recipe: Recipe, device: str | torch.device | None = None) -> tuple[Run, float]:
    """The run that ``recipe`` would start and the seconds it would take, from a few timed updates. Writes nothing."""
    device = distributed.choose_device(device)
    distributed.join(device)
    job = _set_up(recipe, Path(), device)
    loop, times = job.loop, list[float]()
    with explaining_memory(), seeded(recipe.seed), training(loop.model):
        group = [next(job.batches.epoch(recipe.seed, 0, 0))] * recipe.accumulate
        while len(times) < (2 if why_not_compiled(loop.model, recipe) else 5) or (
            sum(times[1:]) < 2 and len(times) < 20
        ):
            start = time.perf_counter()
            loop.update(group, recipe.epochs).tolist()
            times.append(distributed.gather(time.perf_counter() - start)[0])
    seconds = times[0] + min(times[1:]) * job.updates
    if job.validation is not None:
        part, start = job.validation.first(recipe.batch_size), time.perf_counter()
        monitor.accuracies(loop.model, part, loop.threat, recipe.validation_steps, recipe.batch_size)
        rounds = math.ceil(recipe.epochs / recipe.validation_interval)
        seconds += (time.perf_counter() - start) * rounds * len(job.validation) / len(part)
    job.run.shortcuts = loop.update.shortcuts()
    return job.run, seconds
