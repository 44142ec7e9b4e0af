"""Muon on a device without bfloat16. timm's and torch's orthogonalise in it regardless, many times slower."""

from contextlib import AbstractContextManager, nullcontext

import torch

from art_s2o.network import Call, Intercept
from art_s2o.support import hardware


class _StayInFloat32(Intercept):
    """A cast from float32 to bfloat16 becomes a copy."""

    def handle(self, call: Call) -> object:
        result = call.run()
        cast = call.name in ("to", "bfloat16") and result.dtype == torch.bfloat16
        return call.args[0].clone() if cast and call.args[0].dtype == torch.float32 else result


def native_arithmetic(optimizer: torch.optim.Optimizer, device: torch.device) -> AbstractContextManager[object]:
    """The block in which ``optimizer`` takes its step."""
    emulated = "muon" in type(optimizer).__name__.lower() and not hardware.describe(device).bfloat16
    return _StayInFloat32() if emulated else nullcontext()
