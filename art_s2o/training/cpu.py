"""Two shortcuts for the inner attack on a CPU: batches in pieces, and bfloat16 where the processor has it."""

import math

import torch
from torch import Tensor

from art_s2o.attacks.descent import Gradient, input_gradient
from art_s2o.attacks.losses import Loss, cross_entropy
from art_s2o.network import Forward, autocast
from art_s2o.threat import ThreatModel

_PIECE_BYTES = 2**23
_SMALLEST_PIECE = 8
_SMALLEST_WORTH_CASTING = 2**14
_PROBED = 4
_LEAST_GAIN = 0.95


def largest_activation(model: Forward, x: Tensor) -> int:
    """The bytes of the largest tensor that the backward pass needs for one sample."""
    sizes = [1]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.requires_grad * t.nbytes), lambda t: t):
        model(x[:2].clone().requires_grad_())
    return math.ceil(max(sizes) / len(x[:2]))


def in_pieces(activation: int) -> Gradient:
    """The input gradient, piece by piece: activations that outgrow the cache and the allocator's pool cost time."""
    piece = max(_SMALLEST_PIECE, _PIECE_BYTES // activation)

    def gradient(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if (count := math.ceil(len(x) / piece)) <= 1:
            return input_gradient(model, loss, x, target)
        pieces = [input_gradient(model, loss, *pair) for pair in zip(x.chunk(count), target.chunk(count), strict=True)]
        return torch.cat([slope for slope, _ in pieces]), torch.cat([logits for _, logits in pieces])

    return gradient


def suits_bfloat16(model: Forward, activation: int, threat: ThreatModel, x: Tensor, y: Tensor) -> bool:
    """Whether the attack's passes are faster in bfloat16 and as good. The examples themselves stay in float32."""
    if x.dtype != torch.float32 or activation < _SMALLEST_WORTH_CASTING or not torch.cpu._is_avx512_bf16_supported():
        return False
    rounding = (x.bfloat16() - x).flatten(1).norm(math.inf if threat.norm == "Linf" else 2, dim=1)
    if rounding.max() > threat.eps / 4:
        return False
    ball, y = threat.around(x[:_PROBED]), y[:_PROBED]
    start = ball.sample()
    exact, _ = input_gradient(model, cross_entropy, start, y)
    try:
        with autocast(x.device):
            rough, _ = input_gradient(model, cross_entropy, start, y)
    except (RuntimeError, TypeError):  # an operation without a bfloat16 kernel
        return False
    return bool((exact * ball.direction(rough)).sum() > _LEAST_GAIN * (exact * ball.direction(exact)).sum())
