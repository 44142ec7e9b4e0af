"""Folders of images, one subfolder per class, decoded as they are needed."""

import hashlib
import math
import statistics
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from art_s2o.data.samples import Samples

MAX_SIDE = 4096
_DEFAULT_SIDE = 224
_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def class_folders(folder: Path) -> dict[str, Path]:
    """Subfolders by name. macOS and Linux spell accents differently, so names are normalised."""
    found = {unicodedata.normalize("NFC", p.name): p for p in folder.iterdir() if p.is_dir() and _visible(p.name)}
    return dict(sorted(found.items()))


def _decode(path: Path, channels: int) -> Image.Image:
    try:
        with Image.open(path) as file:
            file.load()
            ImageOps.exif_transpose(file, in_place=True)
            image: Image.Image = file
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip and not scale
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            if "transparency" in image.info:
                image = image.convert("RGBA")
            mode = "L" if channels == 1 else "RGB"
            return image if image.mode == mode else image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


class ImageFiles:
    """Image files that index like a uint8 NCHW array. Each is scaled to cover ``shape`` and cropped at the centre."""

    def __init__(self, paths: Sequence[Path], shape: Sequence[int]) -> None:
        if len(shape) != 3 or shape[0] not in (1, 3) or max(shape[1:]) > MAX_SIDE:
            raise ValueError(f"images must have 1 or 3 channels and sides of at most {MAX_SIDE}, not {tuple(shape)}")
        self.paths, self.shape = paths, (len(paths), *shape)
        self.bytes_each = math.prod(shape)

    def _read(self, row: int) -> np.ndarray:
        _, channels, height, width = self.shape
        image = _decode(self.paths[row], channels)
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height))
        return np.asarray(image).reshape(height, width, channels)

    def decode(self, rows: Sequence[int], threads: int = 1) -> torch.Tensor:
        """NCHW, in the channels-last layout that the files have."""
        images = torch.empty((len(rows), *self.shape[2:], self.shape[1]), dtype=torch.uint8)
        if torch.utils.data.get_worker_info():  # while it is untouched: it would be copied there when it is full
            images.set_(torch.UntypedStorage._new_shared(images.numel()), 0, images.shape, images.stride())
        with ThreadPoolExecutor(threads) as pool:
            for place, image in zip(images.numpy(), (pool.map if threads > 1 else map)(self._read, rows), strict=True):
                place[...] = image
        return images.permute(0, 3, 1, 2)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        thumbnails = self.shape[2] * self.shape[3] <= 64 * 64  # threads only slow their decoding
        return self.decode(rows.tolist(), 1 if thumbnails else torch.get_num_threads()).contiguous().numpy()

    def describe(self, rows: np.ndarray) -> str:
        return "\n".join(f"{self.paths[row].name} {self.paths[row].stat().st_size}" for row in rows)


def read_folder(folder: Path, classes: Sequence[str], shape: Sequence[int] | None) -> Samples:
    """All images, labelled by their folder's place in ``classes``, in a fixed order that mixes the classes.

    Without ``shape`` they are RGB, of the commonest size among the first hundred, scaled down to 224 pixels.
    """
    files = []
    for name, subfolder in class_folders(folder).items():
        found = [path.relative_to(subfolder) for path in subfolder.rglob("*") if path.suffix.lower() in _SUFFIXES]
        found = [path for path in found if all(map(_visible, path.parts))]
        if found and name not in classes:
            raise ValueError(f"{subfolder} is not one of the training classes: {', '.join(classes[:20])}")
        label = classes.index(name) if found else -1
        files += [
            (
                hashlib.sha256(f"{label}/{p.with_suffix('').as_posix()}".encode(errors="replace")).digest(),
                subfolder / p,
                label,
            )
            for p in found
        ]
    if not files:
        raise ValueError(f"{folder} has no images in class folders, such as {folder / 'cat' / '1.png'}")
    _, paths, labels = zip(*sorted(files), strict=True)
    if shape is None:
        width, height = statistics.mode(_decode(path, 3).size for path in paths[:100])
        shape = (
            (3, height, width) if max(height, width) <= _DEFAULT_SIDE else (3, *[min(height, width, _DEFAULT_SIDE)] * 2)
        )
    return Samples(ImageFiles(paths, shape), labels)
