"""Random crop and flip, different for each sample, as one gather on the batch's own device."""

import torch
from torch import Tensor
from torch.nn import functional


def crop_and_flip(x: Tensor, padding: int, flip: bool, part: slice = slice(None), of: int | None = None) -> Tensor:
    """Shift each NCHW image by up to ``padding`` pixels, filling with zeros, and mirror half of them.

    ``x`` may be that ``part`` of a batch ``of`` more images. Each then gets what it would get in the whole batch.
    """
    if not (padding or flip):
        return x
    count, _, height, width = x.shape
    shifts = torch.randint(2 * padding + 1, (2, of or count, 1), device=x.device)[:, part]
    rows = shifts[0] + torch.arange(height, device=x.device)
    columns = shifts[1] + torch.arange(width, device=x.device)
    if flip:
        columns = torch.where(torch.rand(of or count, 1, device=x.device)[part] < 0.5, columns.flip(1), columns)
    padded = functional.pad(x, (padding,) * 4).permute(0, 2, 3, 1)
    samples = torch.arange(count, device=x.device)
    return padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
