"""What ``--data`` can name: a data set, ``.npz`` files, tables, or a folder of images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import filelock
import numpy as np
import torch

from art_s2o.data import draws, layouts, tables
from art_s2o.data.cache import download_folder
from art_s2o.data.classes import name_outputs
from art_s2o.data.folders import class_folders, read_folder
from art_s2o.data.samples import Samples

Split = Literal["train", "test"]

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "mnist": "MNIST",
    "fashionmnist": "FashionMNIST",
}


def dataset_name(source: str) -> str | None:
    """The data set that ``source`` names."""
    name = source.lower().replace("-", "").replace("_", "")
    return name if name in (*_TORCHVISION, "digits") else None


def full_path(source: str) -> str:
    return str(Path(source).expanduser().resolve())


def absolute(source: str) -> str:
    """What the user typed, in a form that means the same from any working directory."""
    name = dataset_name(source)
    if name and Path(source).is_dir() and Path.cwd() != download_folder().resolve():
        raise ValueError(
            f"{source} is both a built-in data set and a folder here. Write ./{source} for the folder; "
            "for the built-in set, rename the folder or work from another one"
        )
    return name or full_path(source)


def _named(name: str, split: Split) -> tuple[Samples, list[str] | None]:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        rows = (np.arange(len(digits.target)) % 5 == 0) == (split == "test")
        return Samples((digits.images[rows, None] / 16).astype(np.float32), digits.target[rows]), None
    from torchvision import datasets

    which = {"split": split} if name == "svhn" else {"train": split == "train"}
    try:
        download_folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(download_folder() / ".lock"):  # under torchrun, one rank downloads and the rest wait
            found = getattr(datasets, _TORCHVISION[name])(download_folder(), download=True, **which)
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"could not download {name} into {download_folder()} ({error}). "
            "Put torchvision's files there, or point ART_S2O_DATA at a folder that has them"
        ) from error
    labels = found.labels if name == "svhn" else found.targets
    return Samples(layouts.channels_first(np.asarray(found.data)), labels), getattr(found, "classes", None)


@dataclass(frozen=True)
class Reading:
    """How to read labels and columns.

    Attributes:
        label: A table's column of labels.
        ignore: Its columns that are no features.
        columns: Its features in the model's order, if that is known.
        label_map: From the data's classes to the model's, by name or by number.
        trained_on: The model's class names are those of its training data, and not a publisher's.
    """

    label: str | None = None
    ignore: Sequence[str] = ()
    columns: Sequence[str] | None = None
    label_map: Mapping[str, str] | None = None
    trained_on: bool = True


class Source:
    """Data by the name or path that :func:`absolute` gives. Each part is read when it is asked for.

    Args:
        shape: The shape of the model's samples. Image files are brought to it.
        classes: The model's classes in label order, if it has names for them.
        outputs: How many it has, if that is known.

    Attributes:
        benchmark: The built-in set's name, or None.
        columns: The names of a table's features.
        undivided: The data name no splits.
        classes: The names of the labels, if there are any. A built-in set's are known once a part is read.
    """

    def __init__(
        self,
        place: str,
        shape: Sequence[int] | None = None,
        classes: Sequence[str] | None = None,
        outputs: int | None = None,
        reading: Reading | None = None,
    ) -> None:
        reading = reading or Reading()
        name = partial(
            name_outputs, classes=classes, outputs=outputs, label_map=reading.label_map, trained_on=reading.trained_on
        )
        self.columns: list[str] | None = None
        self.place, self.benchmark, self._shape = place, dataset_name(place), shape
        self.classes: list[str] | None = None
        self._parts: dict[str, Callable[[], Samples]]
        self.undivided, path = False, Path(place)
        if self.benchmark:
            self._parts = {"train": partial(self._built_in, "train"), "test": partial(self._built_in, "test")}
        elif path.is_file() and path.suffix.lower() in tables.SUFFIXES:
            self._open_tables({"train": path}, reading, name)
            self.undivided = True
        elif path.is_file():
            self._parts = {role: partial(layouts.read_npz, path, role) for role in layouts.split_arrays(path)}
            self.undivided = "test" not in self._parts
        elif not path.is_dir():
            raise ValueError(f"{place} is neither a file, a folder nor one of {', '.join(_TORCHVISION)}, digits")
        elif (files := layouts.split_files(path)) and min(files.values()).suffix.lower() in tables.SUFFIXES:
            self._open_tables(files, reading, name)
        elif files:  # here a missing test set is not made up
            self._parts = {role: partial(layouts.read_npz, file, role) for role, file in files.items()}
            self._parts.setdefault("test", partial(layouts.read_npz, path / "test.npz", "test"))
        else:
            folders = layouts.split_folders(path)
            self.undivided, folders = not folders, folders or {"train": path}
            self.classes = name(list(class_folders(next(iter(folders.values())))))
            self._parts = {role: partial(read_folder, part, self.classes, shape) for role, part in folders.items()}
        if reading.label_map and (self.benchmark or self.classes is None):
            raise ValueError(f"a label map is for class folders and tables, and {place} has its labels as numbers")

    def _open_tables(self, files: Mapping[str, Path], reading: Reading, name: Callable[[list[str]], list[str]]) -> None:
        first = tables.Table.read(next(iter(files.values())))
        columns = self.columns = list(reading.columns or first.features(reading.label, reading.ignore))
        classes = self.classes = name(first.classes(reading.label))

        def read(file: Path) -> Samples:
            return (first if file == first.path else tables.Table.read(file)).samples(columns, reading.label, classes)

        self._parts = {role: partial(read, file) for role, file in files.items()}

    def _built_in(self, split: Split) -> Samples:
        samples, self.classes = _named(str(self.benchmark), split)
        return samples

    def _read(self, role: str) -> Samples:
        if role not in self._parts:
            raise ValueError(f"{self.place} has test data and no training data")
        samples = self._parts[role]()
        return samples.without_channel() if self._shape and samples.shape == (1, *self._shape) else samples

    @cached_property
    def _pool(self) -> Samples:
        return self._read("train")

    def split(self, split: Split) -> Samples:
        """Data without a test set always have a tenth kept back as one."""
        if "test" in self._parts:
            return self._read(split)
        held = draws.hold_out(self._pool, 10)
        if split == "test" and not held.any():
            raise ValueError(f"{self.place} has no test set, and too few different samples to hold a tenth out")
        return self._pool.subset(torch.from_numpy(np.flatnonzero(held == (split == "test"))))

    def to_evaluate(self) -> Samples:
        """For data given only to evaluate on: the test split of a source that has splits, else all of it."""
        return self._pool if self.undivided else self.split("test")

    def to_add(self) -> Samples:
        """For extra data: all but a test set of their own."""
        return self._read("train" if "train" in self._parts else "test")


def open_split(
    source: str, split: Split, shape: Sequence[int] | None = None, classes: Sequence[str] | None = None
) -> tuple[Samples, list[str] | None]:
    """One split of a source, and the names of its classes if it has any.

    Args:
        shape: The shape that image files are brought to.
        classes: The class folders in label order, if they are known already.
    """
    if split not in ("train", "test"):
        raise ValueError(f"the split is 'train' or 'test', not {split!r}")
    found = Source(absolute(str(source)), shape, classes)
    samples = found.split(split)
    samples.for_testing = split == "test" and not found.benchmark
    return samples, found.classes
