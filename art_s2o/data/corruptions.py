"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, 2019) in their published layout."""

from pathlib import Path

import numpy as np

from art_s2o.data.samples import Samples

SEVERITIES = 5
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)


def _array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def open_corruptions(folder: Path) -> dict[str, list[Samples]]:
    """Each of the board's corruptions that ``folder``, or its only such subfolder, has: one set for each severity."""
    places = [folder / "labels.npy"] if (folder / "labels.npy").exists() else list(folder.glob("*/labels.npy"))
    if len(places) != 1:
        raise ValueError(f"{folder} must hold labels.npy and a NAME.npy for each corruption, as CIFAR-10-C does")
    labels, sets = np.array(_array(places[0])), {}
    if labels.ndim != 1 or not len(labels) or len(labels) % SEVERITIES:
        raise ValueError(f"{places[0]} has shape {labels.shape}, and needs {SEVERITIES} equal blocks of labels")
    for path in (path for name in CORRUPTIONS if (path := places[0].with_name(f"{name}.npy")).exists()):
        if (x := _array(path)).dtype != np.uint8 or x.ndim != 4 or len(x) != len(labels) or x.shape[3] not in (1, 3):
            raise ValueError(f"{path} holds {x.dtype} of shape {x.shape}, and not {len(labels):,} uint8 NHWC images")
        blocks = (np.split(values, SEVERITIES) for values in (x.transpose(0, 3, 1, 2), labels))
        sets[path.stem] = list(map(Samples, *blocks))
    if not sets:
        raise ValueError(f"{places[0].parent} has none of the corruptions, such as {CORRUPTIONS[0]}.npy")
    return sets
