"""A run's answers on files that have no labels, read as its training data were."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from art_s2o.data import tables
from art_s2o.data.ahead import in_workers
from art_s2o.data.arrays import as_inputs
from art_s2o.data.folders import files_under, is_image
from art_s2o.data.images import ImageFiles
from art_s2o.evaluation.subject import examined
from art_s2o.runs.folder import Run
from art_s2o.runs.loading import load_model
from art_s2o.support import hardware, store
from art_s2o.support.hardware import DeviceLike
from art_s2o.support.randomness import seeded


class Prediction(NamedTuple):
    """``source`` is a file, or a table's ``FILE:LINE``. ``confidence`` is the softmax of the class."""

    source: str
    name: str
    confidence: float


def _files(places: Sequence[store.StrPath]) -> Iterator[Path]:
    for place in map(Path, places):
        if not place.exists():
            raise ValueError(f"there is no file {place}")
        found = sorted(place / name for name in files_under(place) if is_image(name)) if place.is_dir() else [place]
        if not found:
            raise ValueError(f"{place} holds no images")
        yield from found


def _batches(run: Run, files: list[Path], size: int) -> Iterator[tuple[Sequence[str], Tensor]]:
    if run.data.columns:
        for table in map(tables.Table.read, files):
            x, names = torch.from_numpy(table.numbers(run.data.columns)), [f"{table.path}:{n}" for n in table.lines]
            yield from ((names[at : at + size], x[at : at + size]) for at in range(0, len(x), size))
        return
    if len(run.data.shape) != 3 or run.threat.extent not in ((0, 1), (0, 255)):
        raise ValueError(f"{run.folder} was trained on arrays that are no 8-bit images; call its load_model on yours")
    images = ImageFiles(Path(), files, run.data.shape)
    plan = [range(at, min(at + size, len(files))) for at in range(0, len(files), size)]
    for rows, x in zip(plan, in_workers(images.decode, plan, images.bytes_each), strict=True):
        yield [str(files[row]) for row in rows], x


def predict(
    folder: store.StrPath,
    files: Sequence[store.StrPath],
    *,
    weights: str = "best",
    batch_size: int = 64,
    device: DeviceLike = None,
) -> list[Prediction]:
    """The class of each image in ``files`` and in the folders among them, or of each row of CSV files."""
    if not files or batch_size < 1:
        raise ValueError("name at least one file, and a batch_size of 1 or more")
    run, found, answers = Run.open(folder), list(_files(files)), list[Prediction]()
    classes, threat = run.data.classes or list(map(str, range(run.data.num_classes))), run.threat
    with seeded(0), examined(load_model(folder, weights), hardware.choose_device(device)) as subject:
        for names, batch in _batches(run, found, batch_size):
            x = as_inputs(batch, threat, subject.device)
            if not answers:
                subject.meet(x)
            model = subject.prepared
            with torch.no_grad():
                confidences, outputs = model(x).float().softmax(1).max(1)
            for name, output, confidence in zip(names, outputs.tolist(), confidences.tolist(), strict=True):
                if not confidence >= 0:
                    raise ValueError(f"the model returns NaN for {name}")
                answers.append(Prediction(name.encode(errors="replace").decode(), classes[output], confidence))
    return answers
