"""Stratified draws that depend on the samples' content alone, and not on their order."""

import numpy as np
import torch
from torch import Tensor

from art_s2o.data.arrays import hard
from art_s2o.data.samples import Samples


def _queue(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """An order in which every prefix has each class in proportion."""
    by_class = np.lexsort((ids, labels))
    _, starts, sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
    places = (np.arange(len(ids)) - starts.repeat(sizes) + 0.5) / sizes.repeat(sizes)
    return by_class[np.lexsort((ids[by_class], places))]


def _keys(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    return samples.identities[:, 0], hard(samples.y).cpu().numpy()


def where(samples: Samples, chosen: np.ndarray) -> Samples | None:
    return samples.subset(torch.from_numpy(np.flatnonzero(chosen))) if chosen.any() else None


def among(samples: Samples, identities: np.ndarray) -> np.ndarray:
    """Per sample, whether it is one of ``identities``."""
    return np.isin(samples.identities, identities).sum(1) > 0


def without(samples: Samples, identities: np.ndarray, cure: str) -> Samples:
    """The samples that a run has not seen."""
    if (rest := where(samples, ~among(samples, identities))) is None:
        raise ValueError(
            f"the run trained or validated on all {len(samples):,} of these samples, so none is left to test on. {cure}"
        )
    return rest


def left_out(count: int) -> list[str]:
    return [f"{count:,} samples that the run trained or validated on are left out"] if count else []


def by_content(samples: Samples) -> Samples:
    """The same sequence, whatever order the rows or files were in."""
    return samples.subset(torch.from_numpy(np.lexsort(_keys(samples)[::-1])))


def fair_draw(samples: Samples, count: int | None) -> Samples:
    """At most ``count`` samples, in their own order. A larger draw contains a smaller one."""
    if count is None or count >= len(samples):
        return samples
    rows: Tensor = torch.from_numpy(_queue(*_keys(samples))[:count])
    return samples.subset(rows.sort().values)


def hold_out(samples: Samples, one_in: int, most: int | None = None, avoid: np.ndarray | None = None) -> np.ndarray:
    """Per sample, whether it is held out. Copies count once and fall on one side; none of ``avoid`` is taken."""
    ids, labels = _keys(samples)
    distinct, group = np.unique(ids, return_inverse=True)
    lowest = np.full(len(distinct), labels.max())
    np.minimum.at(lowest, group, labels)  # copies may disagree
    held = _queue(distinct, lowest)[: len(distinct) // one_in]
    if avoid is not None:  # none takes their place, or a class that is new to them could be held out whole
        held = held[~np.isin(held, group[among(samples, avoid)])]
    return np.isin(group, held[:most])
