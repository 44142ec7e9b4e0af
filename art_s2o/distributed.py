"""The little that training and evaluation need of ``torch.distributed``. In one process each call is free."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_alone: list[bool] = []


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device asked for, else the GPU if there is one. Under ``torchrun`` a bare ``cuda`` is this rank's GPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}; use cpu, cuda, cuda:N or mps") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device {name} was asked for, but torch finds no GPU")
        if device.index is None:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if launched() else torch.cuda.current_device())
        if device.index >= (count := torch.cuda.device_count()):
            raise ValueError(f"device {device} was asked for, but torch finds {count} GPU{'s' * (count > 1)}")
        return device
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"device {name} was asked for, but torch cannot compute on it here") from None
    return probe.device


def use(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def join(device: torch.device) -> None:
    """Make ``device`` the current one and, under ``torchrun``, join the process group."""
    use(device)
    if launched() and not dist.is_initialized():
        # Ranks may finish their shares of an AutoAttack run hours apart.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=2))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _alone else 1


@contextmanager
def alone() -> Iterator[None]:
    """For one block, this rank works as if it were the only process."""
    _alone.append(True)
    try:
        yield
    finally:
        _alone.pop()


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


@torch.no_grad()
def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, in one message."""
    if world_size() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))


@torch.no_grad()
def copy_from_first(tensors: Sequence[Tensor]) -> None:
    if world_size() > 1:
        for tensor in tensors:
            message = tensor.contiguous()
            dist.broadcast(message, 0)
            tensor.copy_(message)


def gather(value: T) -> list[T]:
    """Every rank's ``value``, in rank order."""
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
