"""Training batches. Their order follows from the seed and the epoch, so a run can resume at any batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils import data

from art_s2o.data.ahead import in_workers
from art_s2o.data.arrays import as_inputs, as_targets, hard, soft
from art_s2o.data.augment import crop_and_flip
from art_s2o.data.images import ImageFiles
from art_s2o.data.samples import Samples, as_pair
from art_s2o.support import hardware
from art_s2o.support.group import ALONE, Group
from art_s2o.support.randomness import derive
from art_s2o.threat import ThreatModel


class Shard(NamedTuple):
    """This rank's part of a batch, and how many samples the whole batch has.

    A batch that is not of the ``usual`` shape, such as an epoch's last, is not worth compiling for.
    ``ids`` are the samples' places in the training set, if they are known.
    """

    x: Tensor
    target: Tensor
    batch_size: int
    usual: bool = True
    ids: Tensor | None = None


class Batches(Protocol):
    """An epoch has ``length`` batches, and the ids in them are under ``samples``. Either may be unknown."""

    length: int | None
    samples: int | None

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        """The epoch's batches from number ``start`` on. Each is drawn with the global generators freshly seeded."""


class Loader(NamedTuple):
    """How to open one epoch of a user's loader, how many batches and samples it has, and its sampler."""

    open_epoch: Callable[[], Iterable[Any]]
    length: int | None
    samples: int | None
    sampler: Any = None


def _mine(group: Group, count: int, skipped: int = 0) -> slice:
    """Every rank takes a batch whole if some would otherwise get less than the two samples that BatchNorm needs.

    With ``skipped``, the slice is of what follows that many samples.
    """
    return slice((group.rank - skipped) % group.size, None, group.size) if count >= 2 * group.size else slice(None)


def _whole_size(group: Group, count: int) -> int:
    return count if _mine(group, count).step else count * group.size


def _read(samples: Samples, plan: Sequence[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
    """Each batch of indices in ``plan`` as inputs in their own dtype, targets and those indices, on ``device``."""
    if isinstance(samples.x, ImageFiles):
        rows = [samples.locate(indices).tolist() for indices in plan]
        images = in_workers(samples.x.decode, rows, samples.x.bytes_each, pin=hardware.describe(device).cudnn)
        batches: Iterable[tuple[Tensor, Tensor]] = zip(images, (samples.y[indices] for indices in plan), strict=True)
    else:
        batches = map(samples.take, plan)
    for pair, indices in zip(batches, plan, strict=True):
        yield [hardware.upload(part, device) for part in (*pair, indices)]


def _joined(targets: Sequence[Tensor]) -> Tensor:
    classes = max((target.shape[1] for target in targets if target.ndim == 2), default=0)
    return torch.cat([soft(target, classes) if classes else target for target in targets])


class ShuffledBatches:
    """Batches of a set that is indexed, optionally with ``extra_share`` of each drawn from ``extra``.

    An epoch has as many samples as ``samples``, however large ``extra`` is, and at least ``min_epoch``. A sample is
    drawn in proportion to its class's size to the power of minus ``balance``. The ids of ``extra`` follow the others.
    """

    def __init__(
        self,
        samples: Samples,
        batch_size: int,
        threat: ThreatModel,
        device: torch.device,
        *,
        crop: int = 0,
        flip: bool = False,
        extra: Samples | None = None,
        extra_share: float = 0.0,
        min_epoch: int = 0,
        balance: float = 0.0,
        group: Group = ALONE,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {batch_size}")
        if (crop or flip) and len(samples.shape) != 3:
            raise ValueError(f"crop and flip need images, not samples of shape {samples.shape}; turn them off")
        if extra is not None and extra.shape != samples.shape:
            raise ValueError(f"the extra data have shape {extra.shape}, and the training data {samples.shape}")
        self._sets = [part.resident(device) for part in (samples, extra) if part is not None]
        for part in self._sets:
            part.check(threat)
        self._threat, self._device, self._crop, self._flip = threat, device, crop, flip
        self._extra_share, self._group = 0.0 if extra is None else extra_share, group
        labels = hard(samples.y).cpu()
        self._weights = labels.bincount().double()[labels] ** -balance if balance or min_epoch > len(samples) else None
        full, rest = divmod(max(len(samples), min_epoch), batch_size)
        self._sizes = [batch_size] * full
        if rest == 1 and full:
            self._sizes[-1] += 1  # BatchNorm cannot train on a single sample
        elif rest:
            self._sizes.append(rest)
        self.length: int | None = len(self._sizes)
        self.samples: int | None = sum(map(len, self._sets))

    def _order(self, generator: torch.Generator) -> Tensor:
        order = torch.randperm(len(self._sets[0]), generator=generator)
        if self._weights is None:
            return order
        count, ends = sum(self._sizes), self._weights[order].cumsum(0)
        # Each sample comes as often as is its due, give or take one.
        marks = (torch.randperm(count, generator=generator).double() + 0.5) * ends[-1] / count
        return order[torch.searchsorted(ends, marks)]

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        generator = torch.Generator().manual_seed(derive(seed, epoch))
        extra = [round(size * self._extra_share) for size in self._sizes]
        own = [size - count for size, count in zip(self._sizes, extra, strict=True)]
        orders = [self._order(generator)[: sum(own)]]
        if len(self._sets) > 1:
            orders.append(torch.randint(len(self._sets[1]), (sum(extra),), generator=generator))
        # This rank's rows of each set, had it taken its part of the whole batch with the sets one after the other.
        parts = [list(map(partial(_mine, self._group), self._sizes, *skipped)) for skipped in ((), (own,))]
        readers = []
        for order, samples, sizes, mine in zip(orders, self._sets, (own, extra), parts, strict=False):
            plan = [rows[part] for rows, part in zip(order.to(samples.y.device).split(sizes), mine, strict=True)]
            readers.append(_read(samples, plan[start:], self._device))
        for index, read in enumerate(zip(*readers, strict=True), start):
            inputs = [
                as_inputs(crop_and_flip(x, self._crop, self._flip, mine[index], sizes[index]), self._threat)
                for (x, *_), sizes, mine in zip(read, (own, extra), parts, strict=False)
            ]
            x, (_, target, ids), size = inputs[0], read[0], self._sizes[index]
            if len(read) > 1:  # shuffled, since a share of the batch, such as S²O's clean pass, must see both kinds
                both = (
                    torch.cat(inputs),
                    _joined([target, read[1][1]]),
                    torch.cat([ids, len(self._sets[0]) + read[1][2]]),
                )
                order = torch.randperm(len(both[0]), device=x.device)
                x, target, ids = (part[order] for part in both)
            yield Shard(x, target, _whole_size(self._group, size), size == self._sizes[0], ids)


class LoadedBatches:
    """Batches from the user's own loader. One with a ``DistributedSampler`` is sharded already.

    A third item of a batch gives the samples' ids, if it is one int64 for each.
    """

    def __init__(
        self, loader: Loader, threat: ThreatModel, device: torch.device, num_classes: int, group: Group = ALONE
    ) -> None:
        self._loader, self.length, self.samples, self._group = loader, loader.length, loader.samples, group
        self._threat, self._device, self._num_classes = threat, device, num_classes
        self._shape: torch.Size | None = None

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        if sharded := isinstance(self._loader.sampler, data.DistributedSampler):
            self._loader.sampler.set_epoch(epoch)
        before: list[Tensor] = []
        for batch in islice(self._loader.open_epoch(), start, None):
            x, y = as_pair(batch)
            self._threat.check(x := as_inputs(x, self._threat))
            parts = [x, as_targets(y, self._num_classes, len(x))]
            parts += [
                ids
                for ids in (batch[2:3] if isinstance(batch, Sequence) else ())
                if isinstance(ids, Tensor) and (ids.dtype, ids.shape) == (torch.int64, (len(x),))
            ]
            if len(x) == 1 and before and before[0].shape[1:] == x.shape[1:]:
                # BatchNorm cannot train on a single sample, so the batch before fills this one up.
                joins: list[Callable[..., Tensor]] = [torch.cat, _joined, torch.cat]
                parts = [join([old[1:], new]) for join, old, new in zip(joins, before, parts, strict=False)]
            before, count, self._shape = parts, len(parts[0]), self._shape or parts[0].shape
            mine = slice(None) if sharded else _mine(self._group, count)
            x, target, *ids = (hardware.upload(part[mine], self._device) for part in parts)
            size = count * self._group.size if sharded else _whole_size(self._group, count)
            yield Shard(x, target, size, parts[0].shape == self._shape, *ids)
