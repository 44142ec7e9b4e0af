"""The processes that share a piece of work. Whatever needs to know is given a group as an argument."""

import atexit
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from art_s2o.support import hardware, launch

T = TypeVar("T")


class Group:
    """All the processes of ``torch.distributed``, or with ``alone`` only this one. With one, each call is free."""

    def __init__(self, alone: bool) -> None:
        self._alone = alone

    @property
    def size(self) -> int:
        return dist.get_world_size() if not self._alone and dist.is_available() and dist.is_initialized() else 1

    @property
    def rank(self) -> int:
        return dist.get_rank() if self.size > 1 else 0

    @torch.no_grad()
    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one message."""
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    @torch.no_grad()
    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by that of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(message := tensor.contiguous(), 0)
            tensor.copy_(message)

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value``, in rank order."""
        values = [value] * self.size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values


ALONE, WORLD = Group(alone=True), Group(alone=False)


def join(name: hardware.DeviceLike) -> tuple[torch.device, Group]:
    """Make the named device the current one and, under ``torchrun``, join the other processes. A job does it once."""
    hardware.use(device := hardware.choose_device(name))
    if launch.launched() and not dist.is_initialized():
        # Ranks may finish their shares of an AutoAttack run hours apart.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=2))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return device, WORLD
