"""What a device can do, and every decision that follows from it. Nothing else asks which card it runs on.

Call ``hardware.describe`` through the module, so that a test can supply another description.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.support import launch

DeviceLike = str | torch.device | None

_CAPS_WITH_BFLOAT16 = ("BF16", "FP16", "AMX", "AVX10", "ALL", "DEFAULT")


@dataclass(frozen=True)
class Hardware:
    """A device's description.

    Attributes:
        kind: torch's device type.
        name: What a report calls it.
        bfloat16: It computes in bfloat16 natively. Emulated, that is slower than float32.
        float64: It can hold float64, which MPS cannot.
        triton: ``torch.compile`` can make GPU kernels for it.
    """

    kind: str
    name: str
    bfloat16: bool = False
    float64: bool = True
    triton: bool = False

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    @property
    def cudnn(self) -> bool:
        return self.kind == "cuda"

    def why_no_bfloat16(self, asked: bool) -> str | None:
        """A request is followed anywhere but on an older CUDA card, where emulation bypasses cuDNN and the compiler."""
        return None if self.bfloat16 or (asked and not self.cudnn) else f"not native on {self.name}"

    def why_no_compiling(self, asked: bool) -> str | None:
        if self.triton or (asked and not self.cudnn):
            return None
        return f"Triton is missing or does not support {self.name}" if self.cudnn else f"not the default on {self.name}"

    def breaks_in_channels_last(self, weight: torch.Size, strided: bool) -> bool:
        """oneDNN's AVX2 kernel for the weight gradient of a narrow, strided 1x1 convolution corrupts the heap."""
        return self.is_host and strided and weight[2:].numel() == 1 and weight[1] < 8


def _host_has_bfloat16() -> bool:
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL"
    return (
        torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and any(word in cap.upper() for word in _CAPS_WITH_BFLOAT16)
    )


@cache
def _describe_accelerator(device: torch.device) -> Hardware:
    if device.type == "cuda":
        major, triton = torch.cuda.get_device_capability(device)[0], find_spec("triton") is not None
        return Hardware("cuda", torch.cuda.get_device_name(device), bfloat16=major >= 8, triton=triton and major >= 7)
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return Hardware(device.type, str(device), float64=False)
    return Hardware(device.type, str(device))


def describe(device: torch.device) -> Hardware:
    return Hardware("cpu", "cpu", _host_has_bfloat16()) if device.type == "cpu" else _describe_accelerator(device)


def choose_device(name: DeviceLike = None) -> torch.device:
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
            index = launch.number("LOCAL_RANK") if launch.launched() else torch.cuda.current_device()
            device = torch.device("cuda", index)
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


def in_float64(tensor: Tensor) -> Tensor:
    """``tensor`` in float64: where it lies, or on the host if its device has no such type."""
    return (tensor if describe(tensor.device).float64 else tensor.cpu()).double()


def out_of_memory(error: BaseException) -> bool:
    """Each of torch's allocators, and each library behind it, says so in its own way."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("out of memory", "can't allocate memory", "ALLOC_FAILED"))
    )


def _set(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """No autocast, no TF32, which is cuDNN's default, and no bfloat16 inside a float32 product."""
    backends: Any = torch.backends
    parts = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    parts += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
    with ExitStack() as stack:
        for part in parts:
            stack.callback(setattr, part, "fp32_precision", part.fp32_precision)
        # torch has two sets of switches, and reading the older raises while they disagree. So both are set.
        with suppress(RuntimeError):
            _set(stack, backends.cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for part in parts:
            part.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield


def why_no_tuning() -> str | None:
    deterministic = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return "deterministic algorithms were asked for" if deterministic else None


@contextmanager
def tuned_convolutions() -> Iterator[None]:
    """cuDNN times its algorithms on each new shape. That pays in updates, and not where batches shrink."""
    with ExitStack() as stack:
        _set(stack, torch.backends.cudnn, "benchmark", True)
        yield


@contextmanager
def differentiable_rnns(model: nn.Module) -> Iterator[None]:
    """cuDNN refuses an RNN's backward pass in eval mode. Train mode without dropout computes the same.

    An RNN with a ``forward`` of its own may do more in train mode, and a scripted one has its dropout built in. A
    model with either runs without cuDNN.
    """
    with ExitStack() as stack:
        for module in model.modules():
            recurrent = isinstance(module, nn.RNNBase) or getattr(module, "original_name", "") in ("RNN", "LSTM", "GRU")
            if not (recurrent and describe(next(module.parameters()).device).cudnn):
                continue
            if type(module) in (nn.RNN, nn.LSTM, nn.GRU):
                _set(stack, module, "dropout", 0.0)
                _set(stack, module, "training", True)
            else:
                _set(stack, torch.backends.cudnn, "enabled", False)
        yield


def seeded_devices() -> tuple[str, list[int]]:
    """The kind of accelerator that has generators of its own, and those in use. It never starts CUDA."""
    if torch.cuda.is_initialized():
        return "cuda", list(range(torch.cuda.device_count()))
    return ("mps", [0]) if torch.backends.mps.is_available() else ("cuda", [])


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move input to ``device``; to a CUDA card from pinned memory and beside its work, so that the host does not wait.

    Input is never used in float64, which some devices lack, so that is narrowed first.
    """
    tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
    if not (tensor.device.type == "cpu" and device.type == "cuda"):
        return tensor.to(device)
    copying, working = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    working.wait_stream(copying)
    tensor.record_stream(working)
    return tensor
