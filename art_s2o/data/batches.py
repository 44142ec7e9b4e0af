"""Training batches. Their order follows from the seed and the epoch, so a run can resume at any batch."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils import data

from art_s2o import distributed
from art_s2o.data.arrays import as_inputs, as_targets, soft
from art_s2o.data.augment import crop_and_flip
from art_s2o.data.samples import Samples, as_pair
from art_s2o.randomness import derive
from art_s2o.threat import ThreatModel


class Shard(NamedTuple):
    """This rank's part of a batch, and how many samples the whole batch has."""

    x: Tensor
    target: Tensor
    batch_size: int


class Batches(Protocol):
    length: int | None

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        """The epoch's batches from number ``start`` on. Each is drawn with the global generators freshly seeded."""


def _mine(count: int) -> slice:
    """Every rank takes a batch whole if some would otherwise get less than the two samples that BatchNorm needs."""
    ranks = distributed.world_size()
    return slice(distributed.rank(), None, ranks) if count >= 2 * ranks else slice(None)


def _shard(x: Tensor, target: Tensor, count: int) -> Shard:
    return Shard(x, target, count if _mine(count).step else count * distributed.world_size())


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
        drop_last: bool = False,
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
        if rest == 1 and full and not drop_last:
            self._sizes[-1] += 1  # BatchNorm cannot train on a single sample
        elif rest and not (drop_last and full):
            self._sizes.append(rest)
        self.length: int | None = len(self._sizes)

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        generator = torch.Generator().manual_seed(derive(seed, epoch))
        extra = [round(size * self._extra_share) for size in self._sizes]
        own = [size - count for size, count in zip(self._sizes, extra, strict=True)]
        orders = [torch.randperm(len(self._sets[0]), generator=generator)[: sum(own)]]
        if len(self._sets) > 1:
            orders.append(torch.randint(len(self._sets[1]), (sum(extra),), generator=generator))
        plans = [
            order.to(part.y.device).split(sizes)
            for order, part, sizes in zip(orders, self._sets, (own, extra), strict=False)
        ]
        for index in range(start, len(self._sizes)):
            parts = [part.take(plan[index]) for part, plan in zip(self._sets, plans, strict=True) if len(plan[index])]
            x = torch.cat(
                [as_inputs(crop_and_flip(x, self._crop, self._flip), self._threat, self._device) for x, _ in parts]
            )
            targets = [target.to(self._device) for _, target in parts]
            if classes := max((target.shape[1] for target in targets if target.ndim == 2), default=0):
                targets = [soft(target, classes) for target in targets]
            target = torch.cat(targets)
            if len(parts) > 1:  # a share of the batch, such as S²O's clean pass, must see both kinds
                order = torch.randperm(len(x), device=self._device)
                x, target = x[order], target[order]
            yield _shard(x[_mine(len(x))], target[_mine(len(x))], len(x))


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

    def epoch(self, seed: int, epoch: int, start: int) -> Iterator[Shard]:
        sharded = isinstance(self._sampler, data.DistributedSampler)
        if sharded:
            self._sampler.set_epoch(epoch)
        for x, y in map(as_pair, islice(self._open(), start, None)):
            x = as_inputs(x, self._threat)
            self._threat.check(x)
            x, target = x.to(self._device), as_targets(y, self._num_classes, len(x)).to(self._device)
            if sharded:
                yield Shard(x, target, len(x) * distributed.world_size())
            else:
                yield _shard(x[_mine(len(x))], target[_mine(len(x))], len(x))
