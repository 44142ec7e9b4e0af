"""A labelled set whose samples are fetched by index, and reading any source of data in order."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils import data

from art_s2o.data import identity
from art_s2o.data.arrays import as_inputs, as_targets, as_tensor, hard
from art_s2o.support.randomness import seeded
from art_s2o.threat import ThreatModel

RESIDENT_BYTES = 2**31
_BLOCK_VALUES = 2**22
_INPUTS = ("pixel_values", "x", "image", "images", "img", "input", "inputs", "features")
_LABELS = ("labels", "label", "y", "target", "targets")


class Samples:
    """Inputs and targets. ``x`` is a tensor, an array (memory-mapped too) or anything else indexed like one.

    Attributes:
        for_testing: It was opened as a test set of the user's own, so a run's model must not have seen any of it.
    """

    for_testing = False

    def __init__(self, x: Any, y: Any, num_classes: int | None = None, rows: Tensor | None = None) -> None:
        self.x = x if hasattr(x, "shape") and not hasattr(x, "iloc") else np.asarray(x)
        if len(self.x.shape) < 2:
            raise ValueError(f"the input must have shape (samples, features...), not {tuple(self.x.shape)}")
        self._rows = rows
        self.y = as_targets(y, num_classes, self.x.shape[0] if rows is None else len(rows))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return tuple(self.x.shape[1:])

    @property
    def num_classes(self) -> int:
        """As many as the labels show."""
        return self.y.shape[1] if self.y.ndim == 2 else int(self.y.max()) + 1

    def locate(self, indices: Tensor) -> Tensor:
        return indices if self._rows is None else self._rows[indices.to(self._rows.device)]

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.locate(indices)
        x = self.x.index_select(0, rows.to(self.x.device)) if isinstance(self.x, Tensor) else self.x[rows.cpu().numpy()]
        return as_tensor(x), self.y[indices.to(self.y.device)]

    def subset(self, indices: Tensor) -> "Samples":
        part = Samples(self.x, self.y[indices], rows=self.locate(indices))
        part.for_testing = self.for_testing
        if "identities" in vars(self):
            part.identities = self.identities[indices.cpu().numpy()]
        return part

    def without_channel(self) -> "Samples":
        """Samples of shape (1, time, features) as a sequence model takes them."""
        return Samples(self.x[:, 0], self.y, rows=self._rows)

    def first(self, count: int | None) -> "Samples":
        return self if count is None or count >= len(self) else self.subset(torch.arange(count))

    def spaced(self, count: int | None) -> "Samples":
        """At most ``count`` samples from all over the set, which may be sorted by class."""
        if count is None or count >= len(self):
            return self
        return self.subset(torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count].sort().values)

    def resident(self, device: torch.device) -> "Samples":
        """The set as one tensor on ``device``, in its own dtype, if it is small. A large one stays streamed."""
        if device.type == "cpu" and isinstance(self.x, Tensor | np.ndarray):
            return self
        first = self.take(torch.arange(1))[0]
        if first.nbytes * len(self) > RESIDENT_BYTES:
            return self
        dtype = torch.float32 if first.dtype == torch.float64 else first.dtype  # the model takes nothing wider
        x = torch.empty(len(self), *self.shape, dtype=dtype, device=device)
        size = max(64, _BLOCK_VALUES // first.numel())
        for place, (block, _) in zip(x.split(size), self.blocks(size), strict=True):
            place.copy_(block.to(dtype))
        return Samples(x, self.y.to(device))

    def blocks(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in torch.arange(len(self)).split(size or max(1, _BLOCK_VALUES // int(np.prod(self.shape)))):
            yield self.take(indices)

    def check(self, threat: ThreatModel) -> None:
        """Check every sample of an array against the threat model; of image files, which are all uint8, a few."""
        for x, _ in (self if isinstance(self.x, Tensor | np.ndarray) else self.first(16)).blocks():
            threat.check(as_inputs(x, threat))

    @cached_property
    def identities(self) -> np.ndarray:
        """One row per sample, of the numbers that it is known by. The first is that of its values."""
        if hasattr(self.x, "identities"):
            return self.x.identities[self.locate(torch.arange(len(self))).numpy()]
        blocks = (x.cpu().numpy() for x, _ in self.blocks())
        return np.fromiter(map(identity.of_values, chain.from_iterable(blocks)), np.int64, len(self))[:, None]

    def fingerprint(self) -> str:
        """SHA-256 of the samples with their labels, in whatever order they are."""
        ids, y = self.identities[:, 0], self.y.cpu()
        order = np.lexsort((hard(y).numpy(), ids))
        return hashlib.sha256(ids[order].tobytes() + y.numpy()[order].tobytes()).hexdigest()


def _item(batch: Mapping[str, Any], names: Sequence[str], what: str) -> Any:
    if len(found := [name for name in batch if str(name).lower() in names]) != 1:
        raise ValueError(
            f"it is unclear which of the batch's keys {', '.join(map(str, batch))} holds the {what}; "
            f"it needs just one of {', '.join(names)}"
        )
    return batch[found[0]]


def as_pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        inputs = ("pixel_values",) if "pixel_values" in batch else _INPUTS  # beside the files that they came from
        return _item(batch, inputs, "inputs"), _item(batch, _LABELS, "labels")
    if not (isinstance(batch, tuple | list) and len(batch) >= 2):
        raise ValueError(f"each batch must be a pair (inputs, labels) or a dictionary, not a {type(batch).__name__}")
    return batch[0], batch[1]


def _is_whole(loader: data.DataLoader) -> bool:
    """Whether the loader only shuffles, shards or trims its whole data set, so that a plain one can replace it."""
    sampler: Any = loader.sampler
    if type(loader) is not data.DataLoader or not loader.batch_size or not isinstance(loader.dataset, Sized):
        return False
    if type(sampler) is data.DistributedSampler:
        return len(sampler.dataset) == len(loader.dataset)  # type: ignore[arg-type]
    plain = type(sampler) in (data.RandomSampler, data.SequentialSampler)
    return plain and len(sampler) == len(sampler.data_source) == len(loader.dataset)


class Stream:
    """Arrays, a Dataset or a DataLoader, read once through in their own order with nothing dropped."""

    def __init__(self, x: Any, y: Any = None) -> None:
        self.length: int | None = None
        if isinstance(x, data.Dataset | data.DataLoader):
            if y is not None:
                raise ValueError("a Dataset or DataLoader brings its own labels; leave y out")
            loader = x if isinstance(x, data.DataLoader) else data.DataLoader(x, 64)
            if _is_whole(loader) and isinstance(loader.dataset, Sized):
                self.length = len(loader.dataset)
                kept = ("batch_size", "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
                loader = data.DataLoader(loader.dataset, **{name: getattr(loader, name) for name in kept})
            self._source: Samples | data.DataLoader = loader
        else:
            self._source = x if isinstance(x, Samples) else Samples(x, y)
            self.length = len(self._source)
        self.columns = None if y is None or np.ndim(y) != 2 or np.shape(y)[1] == 1 else int(np.shape(y)[1])

    @cached_property
    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        assert isinstance(self._source, data.DataLoader)
        return ((as_tensor(x), as_tensor(y)) for x, y in map(as_pair, self._source))

    def peek(self) -> Tensor:
        """The first few inputs, which :meth:`chunks` still gives."""
        if isinstance(self._source, Samples):
            return next(self._source.blocks(3))[0]
        if (first := next(self._batches, None)) is None:
            raise ValueError("there is no data: the loader gave no batch")
        self._batches = chain([first], self._batches)
        return first[0]

    def chunks(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(self._source, Samples):
            yield from self._source.blocks(size)
            return
        pending: list[tuple[Tensor, Tensor]] = []
        for batch in self._batches:
            pending.append(batch)
            while sum(len(x) for x, _ in pending) >= size:
                x, y = map(torch.cat, zip(*pending, strict=True))
                pending = [(x[size:], y[size:])]
                yield x[:size], y[:size]
        if sum(len(x) for x, _ in pending):
            x, y = map(torch.cat, zip(*pending, strict=True))
            yield x, y

    def check(self, threat: ThreatModel, num_classes: int) -> None:
        """Check arrays whole before any work. A loader's batches are checked as they come."""
        if self.columns not in (None, num_classes):
            raise ValueError(f"the labels have {self.columns} columns but the model has {num_classes} outputs")
        if isinstance(self._source, Samples):
            as_targets(self._source.y, num_classes, len(self._source))
            self._source.check(threat)


def collect(source: Any, num_classes: int | None, limit: int | None) -> Samples:
    """A pair of arrays, or an even spread of about ``limit`` samples from a Dataset or DataLoader."""
    if isinstance(source, Samples):
        return source
    if isinstance(source, tuple | list) and len(source) == 2:
        return Samples(source[0], source[1], num_classes)
    if not isinstance(source, data.Dataset | data.DataLoader):
        raise ValueError(f"expected a pair (x, y), a Dataset or a DataLoader, not {type(source).__name__}")
    stream = Stream(source)
    stride = max(1, stream.length // limit) if stream.length and limit else 1
    with seeded(0):  # opening a loader draws a seed
        parts = [(x[::stride].clone(), y[::stride]) for x, y in stream.chunks(16 * stride)]
    if not parts:
        raise ValueError("there is no data: the loader gave no batch")
    return Samples(torch.cat([x for x, _ in parts]), torch.cat([y for _, y in parts]), num_classes)


Data = ArrayLike | Samples | data.Dataset[object] | data.DataLoader[object]
