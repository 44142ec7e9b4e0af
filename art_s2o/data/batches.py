"""Training batches. Their order follows from the seed and the epoch, so a run can resume at any batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils import data

from art_s2o import distributed, hardware
from art_s2o.data.ahead import in_workers
from art_s2o.data.arrays import as_inputs, as_targets, soft
from art_s2o.data.augment import crop_and_flip
from art_s2o.data.images import ImageFiles
from art_s2o.data.samples import Samples, as_pair
from art_s2o.randomness import derive
from art_s2o.threat import ThreatModel


class Shard(NamedTuple):
    """This rank's part of a batch, and how many samples the whole batch has.

    A batch that is not of the ``usual`` shape, such as an epoch's last, is not worth compiling for.
    """

    x: Tensor
    target: Tensor
    batch_size: int
    usual: bool = True


class Batches(Protocol):
    length: int | None

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        """The epoch's batches from number ``start`` on. Each is drawn with the global generators freshly seeded."""


def _mine(count: int, skipped: int = 0) -> slice:
    """Every rank takes a batch whole if some would otherwise get less than the two samples that BatchNorm needs.

    With ``skipped``, the slice is of what follows that many samples.
    """
    ranks = distributed.world_size()
    return slice((distributed.rank() - skipped) % ranks, None, ranks) if count >= 2 * ranks else slice(None)


def _shard(x: Tensor, target: Tensor, count: int, usual: bool) -> Shard:
    return Shard(x, target, count if _mine(count).step else count * distributed.world_size(), usual)


def _read(samples: Samples, plan: Sequence[Tensor], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch of indices in ``plan`` as inputs, in their own dtype, and targets on ``device``."""
    if isinstance(samples.x, ImageFiles):
        rows = [samples.locate(indices).tolist() for indices in plan]
        images = in_workers(samples.x.decode, rows, samples.x.bytes_each, pin=hardware.describe(device).cudnn)
        batches: Iterable[tuple[Tensor, Tensor]] = zip(images, (samples.y[indices] for indices in plan), strict=True)
    else:
        batches = map(samples.take, plan)
    for x, target in batches:
        yield hardware.upload(x, device), hardware.upload(target, device)


def _joined(targets: Sequence[Tensor]) -> Tensor:
    classes = max((target.shape[1] for target in targets if target.ndim == 2), default=0)
    return torch.cat([soft(target, classes) if classes else target for target in targets])


def _mixed(inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """One shuffled batch: a share of it, such as S²O's clean pass, must see both kinds."""
    x, target = torch.cat(list(inputs)), _joined(targets)
    order = torch.randperm(len(x), device=x.device)
    return x[order], target[order]


class ShuffledBatches:
    """Batches of a set that is indexed, optionally with ``extra_share`` of each drawn from ``extra``.

    An epoch has as many samples as ``samples``, however large ``extra`` is.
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
        self._extra_share = 0.0 if extra is None else extra_share
        full, rest = divmod(len(samples), batch_size)
        self._sizes = [batch_size] * full
        if rest == 1 and full:
            self._sizes[-1] += 1  # BatchNorm cannot train on a single sample
        elif rest:
            self._sizes.append(rest)
        self.length: int | None = len(self._sizes)

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        generator = torch.Generator().manual_seed(derive(seed, epoch))
        extra = [round(size * self._extra_share) for size in self._sizes]
        own = [size - count for size, count in zip(self._sizes, extra, strict=True)]
        orders = [torch.randperm(len(self._sets[0]), generator=generator)[: sum(own)]]
        if len(self._sets) > 1:
            orders.append(torch.randint(len(self._sets[1]), (sum(extra),), generator=generator))
        # This rank's rows of each set, had it taken its part of the whole batch with the sets one after the other.
        parts = [[_mine(size) for size in self._sizes], list(map(_mine, self._sizes, own))]
        readers = []
        for order, samples, sizes, mine in zip(orders, self._sets, (own, extra), parts, strict=False):
            plan = [rows[part] for rows, part in zip(order.to(samples.y.device).split(sizes), mine, strict=True)]
            readers.append(_read(samples, plan[start:], self._device))
        for index, read in enumerate(zip(*readers, strict=True), start):
            inputs = [
                as_inputs(crop_and_flip(x, self._crop, self._flip, mine[index], sizes[index]), self._threat)
                for (x, _), sizes, mine in zip(read, (own, extra), parts, strict=False)
            ]
            x, target = inputs[0], read[0][1]
            if len(read) > 1:
                x, target = _mixed(inputs, [target for _, target in read])
            yield _shard(x, target, self._sizes[index], self._sizes[index] == self._sizes[0])


class LoadedBatches:
    """Batches from the user's own loader. One with a ``DistributedSampler`` is sharded already."""

    def __init__(
        self,
        open_epoch: Callable[[], Iterable[Any]],
        length: int | None,
        threat: ThreatModel,
        device: torch.device,
        num_classes: int,
        sampler: Any = None,
    ) -> None:
        self._open, self.length, self._sampler = open_epoch, length, sampler
        self._threat, self._device, self._num_classes = threat, device, num_classes
        self._shape: torch.Size | None = None

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        sharded = isinstance(self._sampler, data.DistributedSampler)
        if sharded:
            self._sampler.set_epoch(epoch)
        before: tuple[Tensor, Tensor] | None = None
        for x, y in map(as_pair, islice(self._open(), start, None)):
            x = as_inputs(x, self._threat)
            self._threat.check(x)
            y = as_targets(y, self._num_classes, len(x))
            if len(x) == 1 and before is not None and before[0].shape[1:] == x.shape[1:]:
                # BatchNorm cannot train on a single sample, so the batch before fills this one up.
                x, y = torch.cat([before[0][1:], x]), _joined([before[1][1:], y])
            before = x, y
            self._shape = self._shape or x.shape
            count, usual, mine = len(x), x.shape == self._shape, slice(None) if sharded else _mine(len(x))
            x, target = (hardware.upload(t[mine], self._device) for t in (x, y))
            yield (
                Shard(x, target, count * distributed.world_size(), usual)
                if sharded
                else _shard(x, target, count, usual)
            )
