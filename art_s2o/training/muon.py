"""Muon on a device without bfloat16. timm's and torch's orthogonalise in it regardless, many times slower."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from art_s2o import hardware


class _StayInFloat32(TorchFunctionMode):
    """A cast from float32 to bfloat16 becomes a copy."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        cast = func in (torch.Tensor.to, torch.Tensor.bfloat16) and result.dtype == torch.bfloat16
        return args[0].clone() if cast and args[0].dtype == torch.float32 else result


def native_arithmetic(optimizer: torch.optim.Optimizer, device: torch.device) -> AbstractContextManager[Any]:
    """The block in which ``optimizer`` takes its step."""
    emulated = "muon" in type(optimizer).__name__.lower() and not hardware.describe(device).bfloat16
    return _StayInFloat32() if emulated else nullcontext()
