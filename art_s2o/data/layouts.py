"""Which folders, files or arrays are the training set and which the test set, from the names that people give them."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from art_s2o.data import tables
from art_s2o.data.folders import class_folders, files_under, is_image, visible
from art_s2o.data.images import MAX_SIDE
from art_s2o.data.samples import Samples

MAX_ARRAY_BYTES = 2**38
_ROLES = {"train": "train(ing)?", "test": "test(ing)?", "validation": "val|valid|validation|dev|eval|evaluation"}
_KINDS = {"x": "x|images?|inputs?|features|data", "y": "y|labels?|targets?"}
_UNNAMED = {"arr_0": "x", "arr_1": "y"}

Pair = tuple[str, str]


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _role(name: str) -> str | None:
    found = {
        role
        for role, spellings in _ROLES.items()
        if any(re.fullmatch(f"({spellings})(set|data)?", word) for word in _words(name))
    }
    return found.pop() if len(found) == 1 else None


def _only(place: Path, role: str, names: list[str]) -> str:
    if len(names) > 1:
        raise ValueError(f"both {min(names)} and {max(names)} in {place} may be the {role} data; move or rename one")
    return names[0]


def _choose(place: Path, roles: dict[str, str | None]) -> dict[str, str]:
    """The names of the train and the test part. Validation data serve for testing where there is nothing else."""
    names = {role: [name for name, own in roles.items() if own == role] for role in _ROLES}
    names["test"] = names["test"] or names["validation"]
    return {role: _only(place, role, names[role]) for role in ("train", "test") if names[role]}


def split_files(folder: Path) -> dict[str, Path]:
    """The folder's ``.npz`` files by role, or else its tables."""
    return _split_files(folder, (".npz",)) or ({} if _has_classes(folder) else _split_files(folder, tables.SUFFIXES))


def _split_files(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    names = [path.name for path in folder.iterdir() if path.suffix.lower() in suffixes and visible(path.name)]
    if not {"train.npz", "test.npz"} & set(map(str.lower, names)) and _has_classes(folder):
        return {}  # such as features saved beside the images
    roles = {name: _role(name) for name in names}
    plain = {name: role for name, role in roles.items() if len(_words(name)) == 2}  # test.npz before test_noisy.npz
    roles = {name: role for name, role in roles.items() if name in plain or role not in plain.values()}
    return {role: folder / name for role, name in _choose(folder, roles).items()}


def _has_classes(folder: Path) -> bool:
    return any(is_image(name) for subfolder in class_folders(folder).values() for name in files_under(subfolder))


def split_folders(folder: Path) -> dict[str, Path]:
    """Nothing if ``folder`` holds class folders. A class may be called train, but then its images lie right in it."""
    folders = class_folders(folder)
    named = {name: role for name in folders if (role := _role(name))}
    labelled: dict[str, str | None] = {name: role for name, role in named.items() if _has_classes(folders[name])}
    if not labelled:
        if len(named) == len(folders) and len(set(named.values())) > 1:
            raise ValueError(f"{', '.join(named)} in {folder} hold no class folders, so their images have no labels")
        return {}
    parts = _choose(folder, labelled)
    others = [name for name in folders if name not in labelled and any(map(is_image, files_under(folders[name])))]
    unclear = [name for name in others if name not in named]
    if unclear and len(parts) < 2:
        raise ValueError(
            f"{folder} holds {unclear[0]} beside {min(parts.values())}, and it is unclear whether these are classes or "
            "splits. Call the splits train and test, or put all the classes into a folder called train"
        )
    if others:
        warnings.warn(f"{folders[others[0]]} is not read: it is no split with class folders", stacklevel=2)
    return {role: folders[name] for role, name in parts.items()}


@contextmanager
def _arrays(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_ARRAY_BYTES:
            raise ValueError(f"it unpacks to {size / 2**30:.0f} GiB, and the limit is {MAX_ARRAY_BYTES >> 30} GiB")
        with np.load(path) as arrays:
            yield arrays
    except (OSError, ValueError, MemoryError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot use {path}: {error}") from error


def _kind(name: str) -> str | None:
    rest = " ".join(word for word in _words(name) if not _role(word))
    return _UNNAMED.get(name) or next((kind for kind, words in _KINDS.items() if re.fullmatch(words, rest)), None)


def split_arrays(path: Path) -> dict[str, Pair]:
    """The names of the inputs and labels of each part. Those that name no split are the training set."""
    with _arrays(path) as arrays:
        names, pairs = arrays.files, dict[str, Pair]()
        for role in _ROLES:
            own = [name for name in names if (_role(name) or "train") == role]
            x, y = ([name for name in own if _kind(name) == kind] for kind in _KINDS)
            if len(x) == len(y) == 1 and "arr_2" not in own:
                pairs[role] = x[0], y[0]
            elif (x or y) and not (role == "validation" and "test" in pairs):
                raise ValueError(f"its {role} data need one array of inputs and one of labels, and it has {names}")
        if not pairs:
            raise ValueError(f"it needs arrays named x and y, and perhaps x_test and y_test, and has {names}")
    parts = {"train": pairs.get("train"), "test": pairs.get("test", pairs.get("validation"))}
    return {role: pair for role, pair in parts.items() if pair}


def channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[-1] <= 4 < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    return x


def read_npz(path: Path, split: str = "train") -> Samples:
    """That split of the file, or the only one that it has."""
    pairs = split_arrays(path)
    x, y = pairs.get(split) or next(iter(pairs.values()))
    with _arrays(path) as arrays:
        samples = Samples(channels_first(arrays[x]), arrays[y])
        if len(samples.shape) == 3 and max(samples.shape[1:]) > MAX_SIDE:
            raise ValueError(f"its images have shape {samples.shape}, and the limit is {MAX_SIDE} pixels a side")
    return samples
