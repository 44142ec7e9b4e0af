"""Shortcuts that only a CPU needs: batches in pieces, attention without the fused kernel, and a heap that stays."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from art_s2o.attacks.descent import Gradient, input_gradient
from art_s2o.attacks.losses import Loss
from art_s2o.network import Forward

MOST_TOKENS = 640  # beyond it, the attention matrices outweigh the memory that bfloat16 saves
_PIECE_BYTES = 2**23
_SMALLEST_PIECE = 8
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_FROM_HEAP = -1, -3, 2**25


def in_pieces(activation: int) -> Gradient:
    """The input gradient, piece by piece: activations that outgrow the cache and the allocator's pool cost time."""
    piece = max(_SMALLEST_PIECE, _PIECE_BYTES // max(1, activation))

    def gradient(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if (count := math.ceil(len(x) / piece)) <= 1:
            return input_gradient(model, loss, x, target)
        pieces = [input_gradient(model, loss, *pair) for pair in zip(x.chunk(count), target.chunk(count), strict=True)]
        return torch.cat([slope for slope, _ in pieces]), torch.cat([logits for _, logits in pieces])

    return gradient


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Attention as two products. In bfloat16 the fused kernel's backward pass is slower than all other layers."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()  # it governs the CPU too
    try:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


@contextmanager
def kept_heap() -> Iterator[None]:
    """glibc returns each update's activations to the system, and mapping them anew costs a tenth of the next.

    Its limits cannot be read, so afterwards they stand where they rise to by themselves. A user's own are left alone.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    set_limit = ctypes.CDLL(None).mallopt
    set_limit(_MMAP_THRESHOLD, _MOST_FROM_HEAP)
    set_limit(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        set_limit(_TRIM_THRESHOLD, 2 * _MOST_FROM_HEAP)
