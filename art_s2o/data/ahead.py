"""Decoding image files ahead of the step, in torch's worker processes."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch.utils import data

from art_s2o.support import launch

T = TypeVar("T")

_MOST_WORKERS = 16
_BATCHES_PER_WORKER = 4  # in shared memory at once: two that wait, one in the making, and a spare
_SECONDS_TO_SAVE = 20


class _Jobs(data.Dataset):
    def __init__(self, work: Callable[[Sequence[int]], object]) -> None:
        self.work = work

    def __getitem__(self, rows: Sequence[int]) -> object:
        try:
            return self.work(rows)
        except ValueError as error:  # raised in a worker, it would come back wrapped in a traceback
            return error


def _outlast_signals(_: int) -> None:
    """A terminal or a scheduler signals every process of a job. A worker that died of it would stop the saving."""
    farewell = threading.Timer(_SECONDS_TO_SAVE, os._exit, [0])
    farewell.daemon = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None if farewell.is_alive() else farewell.start())


def count_workers(batch_bytes: int) -> int:
    """One for each of this process's cores, as far as shared memory holds their batches.

    There are none where a worker cannot be forked: a spawned one would run the user's script again.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon or not os.path.isdir("/dev/shm"):
        return 0
    ranks = launch.number("LOCAL_WORLD_SIZE", 1)
    room = shutil.disk_usage("/dev/shm").free // (ranks * _BATCHES_PER_WORKER * max(1, batch_bytes))
    return min(max(1, len(os.sched_getaffinity(0)) // ranks), _MOST_WORKERS, room)


def in_workers(
    work: Callable[[Sequence[int]], T], plan: Sequence[Sequence[int]], bytes_each: int, pin: bool = False
) -> Iterator[T]:
    """``work`` on each batch of rows in ``plan``, in order. It must draw nothing at random."""
    workers = min(len(plan), count_workers(max(map(len, plan), default=0) * bytes_each))
    if not workers or len(plan) == 1:
        yield from map(work, plan)
        return
    loader = data.DataLoader(
        _Jobs(work),
        batch_size=None,
        sampler=plan,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_outlast_signals,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or opening it would draw from the stream that the batch's crops come from
    )
    for batch in loader:
        if isinstance(batch, ValueError):
            raise batch
        yield batch
