"""Folders of images, one subfolder per class: which files they hold, and which label each has."""

import hashlib
import os
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from art_s2o.data.images import ImageFiles
from art_s2o.data.samples import Samples

# Some of these Pillow may lack. They are listed so that it says so.
_IMAGES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".jp2", ".jxl", ".bmp", ".dib", ".gif", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"),
)
_NOTES = (".txt", ".md", ".json", ".xml", ".csv", ".yaml", ".yml", ".db", ".ini", ".xmp", ".aae", ".identifier")


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def is_image(name: str) -> bool:
    return visible(name) and name.lower().endswith(_IMAGES)


def class_folders(folder: Path) -> dict[str, Path]:
    """Subfolders by name, in the order of their numbers if all are numbers.

    macOS and Linux spell accents differently, so names are normalised.
    """
    paths = [path for path in folder.iterdir() if visible(path.name) and path.is_dir()]
    found = {unicodedata.normalize("NFC", path.name): path for path in paths}
    if len(found) < len(paths):
        raise ValueError(f"two folders in {folder} differ only in how their accents are encoded; merge them")
    numbered = all(map(str.isdecimal, found))
    return dict(sorted(found.items(), key=lambda item: (int(item[0]) if numbered else 0, item[0])))


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The visible files' paths from ``folder``. Links are followed, but not in a circle."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as entries:
        found = [(entry.name, entry.is_dir()) for entry in entries if visible(entry.name)]
    for name, is_folder in found:
        yield from (f"{name}/{rest}" for rest in files_under(folder / name, (*above, real))) if is_folder else [name]


def mixing_key(label: int, name: str) -> bytes:
    return hashlib.sha256(f"{label}/{name.rpartition('.')[0]}".encode(errors="replace")).digest()


def read_folder(folder: Path, classes: Sequence[str], shape: Sequence[int] | None) -> Samples:
    """All images, labelled by their folder's place in ``classes``, in a fixed order that mixes the classes."""
    folder, files = folder.resolve(), []
    unread = [path for path in folder.iterdir() if is_image(path.name) and path.is_file()]
    for name, subfolder in class_folders(folder).items():
        found = list(files_under(subfolder, (folder,)))
        images = [file for file in found if file.lower().endswith(_IMAGES)]
        unread += [subfolder / file for file in found if not file.lower().endswith(_IMAGES + _NOTES)]
        if images and name not in classes:
            raise ValueError(
                f"{subfolder} is not one of the training classes: {', '.join(classes[:20])}. See --label-map"
            )
        label = classes.index(name) if images else -1
        files += [(mixing_key(label, image), subfolder / image, label) for image in images]
    if not files:
        raise ValueError(f"{folder} has no images in class folders, such as {folder / 'cat' / '1.png'}")
    if unread:
        warnings.warn(
            f"{len(unread):,} of the files are not read, such as {min(unread)}: an image must lie in a class folder "
            "and have an image's extension",
            stacklevel=2,
        )
    _, paths, labels = zip(*sorted(files), strict=True)
    return Samples(ImageFiles(folder, paths, shape), labels)
