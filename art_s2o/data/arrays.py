"""From the arrays that people have to float32 inputs and checked labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_s2o.support import hardware
from art_s2o.threat import ThreatModel


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers, not an array of {array.dtype}; map class names to 0, 1, 2, ...")
    dtype = np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype.newbyteorder("=")
    array = np.require(array, dtype, ["C", "W"])
    return torch.from_numpy(array.copy() if any(stride < 0 for stride in array.strides) else array)


def _scaled(x: Tensor) -> Tensor:
    """NumPy asks the system for huge pages, and leaves the other cores to the workers that decode."""
    return torch.from_numpy(np.divide(x.numpy(), np.float32(255))) if x.is_cpu else x.float().div_(255)


def as_inputs(x: Any, threat: ThreatModel, device: torch.device | None = None) -> Tensor:
    """Float32 in the units of the bounds: uint8 images are divided by 255 under the bounds [0, 1]."""
    tensor = as_tensor(x)
    if device is not None:
        tensor = hardware.upload(tensor, device)
    if tensor.ndim < 2:
        raise ValueError(f"the input must have shape (samples, features...), not {tuple(tensor.shape)}")
    if tensor.dtype == torch.uint8 and tensor.ndim > 2 and threat.extent == (0, 1):
        return _scaled(tensor)
    return tensor.float()


def as_targets(y: Any, num_classes: int | None, count: int) -> Tensor:
    """Class indices from indices or one-hot rows. Other rows of probabilities stay as they are."""
    if y is None:
        raise ValueError("the labels y are missing")
    labels = as_tensor(y)
    if labels.ndim == 0 or len(labels) != count:
        raise ValueError(f"there are {count} samples but {len(labels) if labels.ndim else 1} labels")
    if count == 0:
        raise ValueError("there is no data: x is empty")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if num_classes not in (None, labels.shape[1]):
            raise ValueError(f"the labels have {labels.shape[1]} columns but the model has {num_classes} outputs")
        rows = labels.float()
        if not ((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-2).all()):
            raise ValueError("each row of the labels must be one-hot, or probabilities that sum to 1")
        return rows.argmax(1) if (rows.amax(1) == 1).all() else rows
    if labels.numel() != count:
        raise ValueError(f"labels must have shape (N,), (N, 1) or (N, classes), not {tuple(labels.shape)}")
    if labels.is_floating_point() and not (labels.isfinite().all() and torch.equal(labels, labels.round())):
        raise ValueError("labels must be whole numbers, but some are fractions or NaN")
    indices = labels.flatten().long()
    lowest, highest = int(indices.min()), int(indices.max())
    if lowest < 0 or (num_classes is not None and highest >= num_classes):
        outputs = "" if num_classes is None else f", and the model has {num_classes} outputs"
        raise ValueError(f"labels run from {lowest} to {highest}{outputs}; classes must be numbered from 0")
    return indices


def hard(target: Tensor) -> Tensor:
    return target if target.ndim == 1 else target.argmax(1)


def soft(target: Tensor, num_classes: int) -> Tensor:
    return (target[:, None] == torch.arange(num_classes, device=target.device)).float() if target.ndim == 1 else target


def as_labels(y: Any, num_classes: int | None, count: int) -> Tensor:
    return hard(as_targets(y, num_classes, count))
