"""A sample is known by its content: a 64-bit hash of its values, however they are stored.

Runs store these numbers, so the way they are computed is part of the run format.
"""

import hashlib
from typing import Any

import numpy as np

_FEWEST_PIXELS = 16


def of_bytes(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def _as_levels(sample: np.ndarray) -> np.ndarray:
    """Bytes if the sample is 8-bit pixels, also cast to floats or divided by 255; else float32."""
    if sample.dtype == np.uint8 and sample.max() > 1:
        return sample
    values = sample.astype(np.float32) + np.float32(0)  # which makes -0.0 the same as 0.0
    lowest, highest = values.min(), values.max()
    if not 0 <= lowest <= highest <= 255:
        return values
    divided = highest <= 1 and values.size >= _FEWEST_PIXELS
    scaled = values * 255 if divided else values
    levels = np.rint(scaled)
    return levels.astype(np.uint8) if (np.abs(scaled - levels) <= divided * 1e-3 * levels).all() else values


def of_values(sample: np.ndarray) -> int:
    """Of one sample, with any channels first. A grey image is the same in one channel or in three."""
    if sample.ndim == 3 and len(sample) == 3 and all(np.array_equal(sample[0], other) for other in sample[1:]):
        sample = sample[0]
    return of_bytes(np.ascontiguousarray(_as_levels(sample)))
