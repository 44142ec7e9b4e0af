"""The splits of runs in format 1, which went by each sample's place. They hold only while the data are unchanged."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
import torch

from art_s2o.data.folders import class_folders, read_folder
from art_s2o.data.images import ImageFiles
from art_s2o.data.samples import Samples
from art_s2o.data.sources import Source
from art_s2o.recipes.settings import Recipe
from art_s2o.runs.folder import Run

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}


def _fingerprint(samples: Samples) -> str:
    digest = hashlib.sha256(samples.y.numpy().tobytes())
    if isinstance(samples.x, ImageFiles):
        paths = (samples.x.paths[row] for row in samples.locate(torch.arange(len(samples))).tolist())
        digest.update("\n".join(f"{path.name} {path.stat().st_size}" for path in paths).encode())
    else:
        for x, _ in samples.blocks():
            digest.update(x.numpy().tobytes())
    return digest.hexdigest()


def _images(folder: Path, run: Run) -> Samples:
    """Format 1 knew fewer extensions, and followed no links within a class."""
    folders = class_folders(folder.resolve())
    samples = read_folder(folder, run.data.classes or sorted(folders), run.data.shape)
    paths = cast(ImageFiles, samples.x).paths
    listed = {path for part in folders.values() for path in part.rglob("*") if path.suffix.lower() in _SUFFIXES}
    return samples.subset(torch.tensor([row for row, path in enumerate(paths) if path in listed]).long())


def _pools(place: str, run: Run) -> Iterator[Samples]:
    if not run.data.classes or not Path(place).is_absolute() or Path(place).is_file():
        with suppress(ValueError, OSError):
            yield Source(place, run.data.shape).to_add()
    if Path(place).is_absolute() and Path(place).is_dir():
        for folder in (*(path for path in Path(place).iterdir() if path.name.lower() == "train"), Path(place)):
            with suppress(ValueError, OSError):
                yield _images(folder, run)


def find(run: Run, place: str, part: int = 0) -> tuple[Samples, Samples | None] | None:
    """The run's training data (``part`` 1: its extra data) if they are at ``place``, and any tenth kept back."""
    wanted = run.data.fingerprint[part]
    for pool in _pools(place, run):
        if _fingerprint(pool) == wanted:
            return pool, None
        rows = np.arange(len(pool))
        if len(pool) > 1 and _fingerprint(kept := pool.subset(torch.from_numpy(rows[rows % 10 > 0]))) == wanted:
            return kept, pool.subset(torch.from_numpy(rows[::10]))
    return None


def require(run: Run, *places: str | None, part: int = 0) -> tuple[Samples, Samples | None]:
    """:func:`find` at the first of ``places`` that has them."""
    for place in dict.fromkeys(filter(None, places)):
        if found := find(run, place, part):
            return found
    raise ValueError(
        f"{run.folder} is a run of format 1, which knows its samples by their place, and its data at {places[-1]} "
        "have changed or gone. Put them back as they were, or train anew. To evaluate on data that you know it has "
        "never seen, give these with --data and add --score-training-data; to start from its weights, copy "
        "them out of the run"
    )


def split(samples: Samples, recipe: Recipe) -> tuple[Samples, Samples | None]:
    held = min(len(samples) // 5, len(samples) if recipe.validation_size is None else recipe.validation_size)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    kept = order[held:][: recipe.train_size]
    return samples.subset(kept.sort().values), samples.subset(order[:held]) if held else None
