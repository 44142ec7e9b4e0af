"""The one loop behind every gradient attack, in training and in evaluation. It never waits for a device."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from art_s2o.attacks.losses import Loss
from art_s2o.network import Forward
from art_s2o.threat import Ball, per_sample

Gradient = Callable[[Forward, Loss, Tensor, Tensor], tuple[Tensor, Tensor]]


def default_step(steps: int) -> float:
    """The step size as a share of eps: enough to cross the ball, but no finer than a tenth."""
    return min(1.0, max(2.5 / steps, 0.1))


def input_gradient(model: Forward, loss: Loss, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The loss's gradient at ``x``, zero if the model passes none, and the logits there."""

    def total(x: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(x).float()
        return loss(logits, target).sum(), logits

    if torch.compiler.is_compiling():
        return torch.func.grad(total, has_aux=True)(x)
    x = x.detach().requires_grad_()
    value, logits = total(x)
    gradient = torch.autograd.grad(value, x, materialize_grads=True)[0] if value.requires_grad else torch.zeros_like(x)
    return gradient, logits.detach()


def step(
    model: Forward,
    loss: Loss,
    target: Tensor,
    ball: Ball,
    x: Tensor,
    size: Tensor,
    velocity: Tensor | None,
    momentum: float,
    gradient: Gradient,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """One step up the loss: the next point, the velocity, and the logits at the point that was left."""
    slope, logits = gradient(model, loss, x, target)
    if momentum:
        slope = slope.nan_to_num(0, 0, 0)
        slope = slope / slope.abs().mean(tuple(range(1, x.ndim)), keepdim=True).clamp_min(1e-30)
        velocity = slope = slope if velocity is None else slope.add_(velocity, alpha=momentum)
    return ball.step(x, size, slope), velocity, logits


def descend(
    model: Forward,
    loss: Loss,
    target: Tensor,
    ball: Ball,
    x: Tensor,
    sizes: Iterable[float],
    *,
    momentum: float = 0.0,
    gradient: Gradient = input_gradient,
    observe: Callable[[Tensor, Tensor], None] | None = None,
    take_step: Callable[..., tuple[Tensor, Tensor | None, Tensor]] = step,
) -> Tensor:
    """Raise ``loss`` within ``ball`` from ``x`` and return the last point.

    Args:
        sizes: Each step's length, as a share of the ball's radius.
        gradient: Where the direction comes from, if not from backpropagation.
        observe: Called with every point visited and its logits, at the price of one more forward pass.
        take_step: A compiled :func:`step`.
    """
    velocity = None
    for size in sizes:
        following, velocity, logits = take_step(
            model, loss, target, ball, x, size * ball.radius, velocity, momentum, gradient
        )
        if observe:
            observe(x, logits)
        x = following
    if observe:
        with torch.no_grad():
            observe(x, model(x).float())
    return x


class Best:
    """An observer that keeps, per sample, the point with the highest score. NaN logits count as fooled."""

    def __init__(self, x: Tensor, score: Callable[[Tensor], Tensor]) -> None:
        self.x, self.score = x, score
        self.value = torch.full((len(x),), -torch.inf, device=x.device)

    def __call__(self, x: Tensor, logits: Tensor) -> None:
        value = self.score(logits).masked_fill(logits.isnan().any(1), torch.inf)
        better = value > self.value
        self.x = torch.where(per_sample(better, x), x, self.x)
        self.value = torch.where(better, value, self.value)
