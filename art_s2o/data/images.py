"""Image files as an array, decoded as they are needed."""

import io
import math
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from art_s2o.data import identity, samples
from art_s2o.data.ahead import in_workers
from art_s2o.data.cache import KnownFiles

MAX_SIDE = 4096
MAX_FILE_BYTES = 2**30
_DEFAULT_SIDE, _SIZED_BY, _HASHED_TOGETHER = 224, 100, 128


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper pixels, and not scale them."""
    values = np.asarray(image)
    lowest, highest, full = values.min(), values.max(), 1 if image.mode == "F" else 65535
    dim = full > 1 and highest < 2**12 and (values % 257).any()  # 8 to 12 bits in 16 would come out black
    if dim or not 0 <= lowest <= highest <= full:
        raise ValueError(
            f"its pixels span {lowest:g} to {highest:g}, so it is unclear which value is white. "
            "Scale the images to 8 bits, to the whole of 16 bits, or to floats in [0, 1]"
        )
    return Image.fromarray((values * (255 / full)).round().astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.asarray(flat).min() == 255 and np.ptp(np.asarray(image.getchannel("A"))):
        raise ValueError("it is white on a transparent ground, and would come out blank. Give the images a background")
    return flat


def _decode(content: bytes) -> Image.Image:
    """Upright and in RGB, as a viewer shows it."""
    with Image.open(io.BytesIO(content)) as file:
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        image: Image.Image = file
        if image.mode.startswith(("I", "F")):
            image = _in_8_bits(image)
        if image.has_transparency_data:
            return _on_white(image)
        return image if image.mode == "RGB" else image.convert("RGB")


class ImageFiles:
    """Files under ``root`` that index like a uint8 NCHW array. Each is scaled to cover ``shape`` and cropped.

    Without ``shape`` they are RGB, of the commonest size among the first hundred, scaled down to 224 pixels.
    """

    def __init__(self, root: Path, paths: Sequence[Path], shape: Sequence[int] | None) -> None:
        self._root, self.paths = root, paths
        self._contents: dict[int, bytes] = {}  # this and the next spare a second reading
        self._decoded: dict[int, np.ndarray] = {}
        shape = shape or self._commonest_shape()
        if len(shape) != 3 or shape[0] not in (1, 3) or max(shape[1:]) > MAX_SIDE:
            raise ValueError(f"images must have 1 or 3 channels and sides of at most {MAX_SIDE}, not {tuple(shape)}")
        self.shape, self.bytes_each = (len(paths), *shape), math.prod(shape)

    def name(self, row: int) -> str:
        """Its path from the root, as text that any file can hold."""
        return self.paths[row].relative_to(self._root).as_posix().encode(errors="replace").decode()

    def _open(self, row: int) -> tuple[bytes, Image.Image]:
        path = self.paths[row]
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 30} GiB")
            content = self._contents.get(row) or path.read_bytes()
            return content, _decode(content)
        except Image.UnidentifiedImageError as error:
            raise ValueError(
                f"cannot read the image {path}: it is damaged, or in a format that Pillow lacks"
            ) from error
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {path}: {error}") from error

    def _commonest_shape(self) -> tuple[int, ...]:
        sizes = []
        for row in range(min(_SIZED_BY, len(self.paths))):
            self._contents[row], image = self._open(row)
            sizes.append(image.size)
        width, height = statistics.mode(sorted(sizes))
        if max(height, width) > _DEFAULT_SIDE:
            height = width = min(height, width, _DEFAULT_SIDE)
        return 3, height, width

    def _fitted(self, image: Image.Image) -> np.ndarray:
        _, channels, height, width = self.shape
        image = image.convert("L") if channels == 1 else image
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height))
        return np.asarray(image).reshape(height, width, channels)

    def _read(self, row: int) -> np.ndarray:
        return self._decoded[row] if row in self._decoded else self._fitted(self._open(row)[1])

    def decode(self, rows: Sequence[int], threads: int = 1) -> Tensor:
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

    def _identify(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The files' identities, and their images too if the whole set fits in memory."""
        fits, pairs, images = self.bytes_each * len(self.paths) <= samples.RESIDENT_BYTES, [], []
        for content, image in map(self._open, rows):
            pairs.append([identity.of_values(np.asarray(image).transpose(2, 0, 1)), identity.of_bytes(content)])
            images += [self._fitted(image)] if fits else []
        return torch.tensor(pairs), torch.from_numpy(np.array(images, np.uint8))

    @cached_property
    def identities(self) -> np.ndarray:
        """Per file, that of its pixels, which survives saving anew, and of its bytes, which survives a new decoder."""
        known = KnownFiles(self._root, self.paths)
        plan = [known.missing[at : at + _HASHED_TOGETHER] for at in range(0, len(known.missing), _HASHED_TOGETHER)]
        for rows, (pairs, images) in zip(plan, in_workers(self._identify, plan, self.bytes_each), strict=True):
            known.identities[rows] = pairs.numpy()
            self._decoded |= zip(rows, images.numpy().copy(), strict=False)  # a copy frees the shared memory
        if plan:
            known.save()
        self._contents.clear()
        return known.identities
