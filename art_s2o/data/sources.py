"""What ``--data`` can name: a data set, a folder with ``train.npz`` and ``test.npz``, or a folder of images."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import filelock
import numpy as np
import torch

from art_s2o.data.folders import MAX_SIDE, class_folders, read_folder
from art_s2o.data.samples import Samples

Split = Literal["train", "test"]

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "mnist": "MNIST",
    "fashionmnist": "FashionMNIST",
}
_KEYS = (("x", "y"), ("x_{}", "y_{}"), ("image", "label"), ("images", "labels"), ("arr_0", "arr_1"))
_TEST_FOLDERS = ("test", "val", "valid", "validation")
MAX_ARRAY_BYTES = 2**38


def dataset_name(source: str) -> str | None:
    """The data set that ``source`` names. A folder of the same name is written ``./cifar10``."""
    name = source.lower().replace("-", "").replace("_", "")
    return name if name in (*_TORCHVISION, "digits") else None


def absolute(source: str) -> str:
    """``source`` in a form that means the same from any working directory."""
    return dataset_name(source) or str(Path(source).expanduser().resolve())


def download_folder() -> Path:
    return Path(os.environ.get("ART_S2O_DATA", "~/.cache/art_s2o")).expanduser()


def _channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[-1] <= 4 < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    return x


def _held_out(samples: Samples, split: Split, share: int) -> Samples:
    """For data without a test set: one sample in ``share`` is always kept back as one."""
    is_test = torch.arange(len(samples)) % share == 0
    return samples.subset((is_test if split == "test" else ~is_test).nonzero()[:, 0])


def _named(name: str, split: Split) -> tuple[Samples, list[str] | None]:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _held_out(Samples((digits.images[:, None] / 16).astype(np.float32), digits.target), split, 5), None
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
    return Samples(_channels_first(np.asarray(found.data)), labels), getattr(found, "classes", None)


def read_npz(path: Path, split: Split = "train") -> Samples:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_ARRAY_BYTES:
            raise ValueError(f"it unpacks to {size / 2**30:.0f} GiB, and the limit is {MAX_ARRAY_BYTES >> 30} GiB")
        with np.load(path) as arrays:
            names = {name.lower(): name for name in arrays.files}
            keys = [(x.format(split), y.format(split)) for x, y in _KEYS]
            pair = next((pair for pair in keys if set(pair) <= set(names)), None)
            if pair is None:
                raise ValueError(f"it needs arrays named x and y, or x_{split} and y_{split}, and has {arrays.files}")
            samples = Samples(_channels_first(arrays[names[pair[0]]]), arrays[names[pair[1]]])
        if len(samples.shape) == 3 and max(samples.shape[1:]) > MAX_SIDE:
            raise ValueError(f"its images have shape {samples.shape}, and the limit is {MAX_SIDE} pixels a side")
        return samples
    except (OSError, ValueError, MemoryError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot use {path}: {error}") from error


def open_split(
    source: str, split: Split, shape: Sequence[int] | None = None, classes: Sequence[str] | None = None
) -> tuple[Samples, list[str] | None]:
    """One split of a source, and the names of its classes if it has any.

    Args:
        shape: The shape that image files are brought to.
        classes: The class folders in label order, if they are known already.
    """
    if name := dataset_name(source):
        return _named(name, split)
    path = Path(source).expanduser()
    if path.is_file():
        samples = read_npz(path, split)
        with np.load(path) as arrays:
            has_splits = "x_test" in map(str.lower, arrays.files)
        return samples if has_splits else _held_out(samples, split, 10), None
    if not path.is_dir():
        raise ValueError(f"{source} is neither a folder nor one of {', '.join(_TORCHVISION)}, digits")
    if (path / "train.npz").exists() or (path / "test.npz").exists():
        return read_npz(path / f"{split}.npz", split), None
    parts = {name.lower(): folder for name, folder in class_folders(path).items()}
    train = parts.get("train")
    test = next((parts[name] for name in _TEST_FOLDERS if name in parts), None)
    if train is None and test is not None and not class_folders(test):
        test = None  # a class that happens to be called "test"
    names = list(classes or class_folders(train or test or path))
    if test is None:
        return _held_out(read_folder(train or path, names, shape), split, 10), names
    if split == "train" and train is None:
        raise ValueError(f"{path} has {test.name}/ but no train/ folder")
    return read_folder(train if split == "train" and train else test, names, shape), names


def open_extra(source: str, shape: Sequence[int], classes: Sequence[str] | None) -> Samples:
    """All of one ``.npz`` file, or of one folder of class folders."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return read_npz(path)
    return read_folder(path, list(classes or class_folders(path)), shape)


def open_test(
    source: str, shape: Sequence[int] | None, classes: Sequence[str] | None
) -> tuple[Samples, list[str] | None]:
    """Data given only to evaluate on: the test split of a source that has splits, else all of it."""
    path = Path(source).expanduser()
    if not dataset_name(source):
        if path.is_file():
            return read_npz(path, "test"), None
        folders = class_folders(path) if path.is_dir() else {}
        if (
            folders
            and not (path / "test.npz").exists()
            and not {"train", *_TEST_FOLDERS} & set(map(str.lower, folders))
        ):
            names = list(classes or folders)
            return read_folder(path, names, shape), names
    return open_split(source, "test", shape, classes)
