"""The second Kronecker factor of the Laplace estimator: the loss's curvature at each layer's output."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.network import logits_of
from art_s2o.s2o.products import gram
from art_s2o.support import hardware

EXACT_CLASSES = 16


def _roots(logits: Tensor) -> Tensor:
    """Vectors v, stacked first, whose outer products add up to diag(p) - p p^T; with many classes, in expectation."""
    p, classes = logits.detach().softmax(1), logits.shape[1]
    if classes <= EXACT_CLASSES:
        return p.T[..., None].sqrt() * (torch.eye(classes).to(p)[:, None] - p)
    scaled = p.sqrt() * torch.empty(EXACT_CLASSES, *p.shape).to(p).bernoulli_().mul_(2).sub_(1)
    return (scaled - p * scaled.sum(2, keepdim=True)) / EXACT_CLASSES**0.5


def output_factors(model: nn.Module, layers: Mapping[str, nn.Module], batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Per layer, the mean Gauss-Newton matrix of cross-entropy in its outputs, summed over positions.

    For a piecewise linear network that is the Hessian. Each has shape (groups, d, d).
    """
    outputs: list[tuple[str, Tensor]] = []
    sums: dict[str, Any] = dict.fromkeys(layers, 0)

    def keep(name: str, output: Tensor) -> Tensor:
        outputs.append((name, output if output.requires_grad else output.requires_grad_()))
        return output.clone()  # an in-place activation must not move the point that we differentiate at

    handles = [
        layer.register_forward_hook(lambda _, __, out, name=name: keep(name, out)) for name, layer in layers.items()
    ]
    count = 0
    try:
        for x in batches:
            logits, count = logits_of(model, x), count + len(x)
            for root in _roots(logits):
                slopes = torch.autograd.grad(
                    logits, [out for _, out in outputs], root, retain_graph=True, materialize_grads=True
                )
                for (name, _), slope in zip(outputs, slopes, strict=True):
                    slope = slope.movedim(1, -1) if isinstance(layers[name], nn.Conv2d) else slope
                    groups = getattr(layers[name], "groups", 1)
                    rows = slope.reshape(-1, groups, slope.shape[-1] // groups).transpose(0, 1)
                    sums[name] = sums[name] + hardware.in_float64(gram(rows))
            outputs.clear()
            del logits, slopes
    finally:
        for handle in handles:
            handle.remove()
    return {name: total / count for name, total in sums.items()}
