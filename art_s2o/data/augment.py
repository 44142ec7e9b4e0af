"""Random crop and flip, different for each sample, on the batch's own device."""

import torch
from torch import Tensor
from torch.nn import functional

_ONE_THREAD = 2**15 - 1  # values; for more, torch starts threads, which wait for the cores that are decoding


def _gathered(padded: Tensor, size: torch.Size, shifts: Tensor, mirrored: Tensor) -> Tensor:
    """One kernel, and no value read to the host."""
    samples, rows, columns = (torch.arange(length, device=padded.device) for length in (len(padded), *size))
    rows, columns = shifts[0] + rows, shifts[1] + torch.where(mirrored, columns.flip(0), columns)
    return padded.permute(0, 2, 3, 1)[samples[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def _sliced(padded: Tensor, size: torch.Size, shifts: Tensor, mirrored: Tensor) -> Tensor:
    """A CPU copies whole rows many times faster than it gathers pixels."""
    images = torch.empty_like(padded[:, :, : size[0], : size[1]])
    rows = max(1, _ONE_THREAD // (padded.shape[1] * size[1]))
    places = torch.cat([*shifts, mirrored], 1).tolist()
    for image, source, (top, left, mirror) in zip(images, padded, places, strict=True):
        window = source[:, top : top + size[0], left : left + size[1]]
        for place, band in zip(image.split(rows, 1), window.split(rows, 1), strict=True):
            place.copy_(band.flip(2) if mirror else band)
    return images


def crop_and_flip(x: Tensor, padding: int, flip: bool, part: slice = slice(None), of: int | None = None) -> Tensor:
    """Shift each NCHW image by up to ``padding`` pixels, filling with zeros, and mirror half of them.

    ``x`` may be that ``part`` of a batch ``of`` more images. Each then gets what it would get in the whole batch.
    """
    if not (padding or flip):
        return x
    count = of or len(x)
    shifts = torch.randint(2 * padding + 1, (2, count, 1), device=x.device)[:, part]
    mirrored = torch.rand(count, 1, device=x.device)[part] < 0.5 if flip else shifts[0] < 0
    padded = functional.pad(x, (padding,) * 4) if padding else x
    return (_sliced if x.is_cpu else _gathered)(padded, x.shape[2:], shifts, mirrored)
