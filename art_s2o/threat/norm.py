"""What a norm must supply, the ball that it spans, and finding one by name."""

import importlib
import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from art_s2o.support.imports import import_object, modules_in


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per sample so that it broadcasts against the batch ``like``."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


class Norm(ABC):
    """A way to measure a perturbation. A subclass with a ``name`` and three methods works wherever ``norm`` is taken.

    Every method takes a batch and treats each sample alone. None may read a value to the host.

    Attributes:
        name: What reports call it. ``norm=`` takes it in any case, once the class is defined.
        first_step: The first step of each run of the ``fast`` suite, as a multiple of the radius.
        rough: Any network's loss has many local optima in its ball, so that suite restarts more often.
        per_feature: The radius limits each feature by itself, so one as wide as the input's range is a mistake.
    """

    name: ClassVar[str]
    first_step: ClassVar[float] = 2.0
    rough: ClassVar[bool] = False
    per_feature: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _KNOWN[_key(cls.name)] = cls

    @abstractmethod
    def length(self, delta: Tensor) -> Tensor:
        """The norm of each sample, of shape (N,). Every verdict rests on it."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of length one that gains most along ``gradient``."""

    @abstractmethod
    def project(self, ball: "Ball", x: Tensor) -> Tensor:
        """The point of ``ball``, within its radius and its bounds, that is nearest to ``x``."""

    def step(self, ball: "Ball", x: Tensor, size: Tensor, gradient: Tensor) -> Tensor:
        """The point of ``ball`` that an attack at ``x`` goes to, by a step of ``size`` along ``gradient``."""
        return self.project(ball, torch.addcmul(x, size, self.direction(gradient)))

    def stretched(self, weights: Tensor) -> "Norm":
        """This norm with each feature's reach multiplied by its weight."""
        return Stretched(self, weights)

    def dual_length(self, gradient: Tensor) -> Tensor:
        """The most that a step of length one gains along ``gradient``, of shape (N,)."""
        return (gradient * self.direction(gradient)).flatten(1).sum(1)

    def noise(self, like: Tensor) -> Tensor:
        """Gaussian noise, scaled to a length of about one."""
        return self.direction(torch.randn_like(like))

    def start(self, like: Tensor) -> Tensor:
        """A random perturbation of length one or less: a uniform length in a random direction."""
        return per_sample(torch.rand(len(like), device=like.device), like) * self.noise(like)

    def box(self, x: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The ``lower`` and ``upper`` of a ball around ``x``. A norm may tighten them, once for all projections."""
        return low, high

    def diagonal(self, like: Tensor) -> float:
        """The length of a change of one in every feature of a sample."""
        return float(self.length(torch.ones(1, *like.shape[1:], dtype=torch.float64)))

    def reach(self, like: Tensor) -> float:
        """The L2 radius that encloses a ball of radius one."""
        return max(1.0, math.sqrt(like[0].numel()) / self.diagonal(like))


class Ball(NamedTuple):
    """The inputs allowed around one batch: within ``radius`` of ``centre`` and between ``lower`` and ``upper``."""

    centre: Tensor
    radius: Tensor
    lower: Tensor
    upper: Tensor
    norm: Norm

    def project(self, x: Tensor) -> Tensor:
        """The nearest allowed point."""
        return self.norm.project(self, x)

    def step(self, x: Tensor, size: Tensor, gradient: Tensor) -> Tensor:
        """An allowed point, a step of ``size`` from ``x`` along ``gradient``."""
        return self.norm.step(self, x, size, gradient)

    def corner(self) -> Tensor:
        """A random point far out."""
        return self.step(self.centre, self.radius, torch.randn_like(self.centre))

    def sample(self) -> Tensor:
        """A random allowed point."""
        return self.project(self.centre + self.radius * self.norm.start(self.centre))


class Stretched(Norm):
    """``base`` on the change divided by ``weights``, which broadcast against a batch. A weight of 0 fixes a feature."""

    def __init__(self, base: Norm, weights: Tensor) -> None:
        self.base, self.weights, self.inverse = base, weights, weights.reciprocal().masked_fill(weights == 0, 0)
        vars(self).update(name=base.name, first_step=base.first_step)

    def length(self, delta: Tensor) -> Tensor:
        """Of the features that may move."""
        return self.base.length(delta * self.inverse.to(delta.device))

    def direction(self, gradient: Tensor) -> Tensor:
        return self.weights * self.base.direction(self.weights * gradient)

    def noise(self, like: Tensor) -> Tensor:
        return self.weights * self.base.noise(like)

    def start(self, like: Tensor) -> Tensor:
        return self.weights * self.base.start(like)

    def _in_units(self, ball: Ball, x: Tensor) -> tuple[Ball, Tensor]:
        origin = torch.zeros_like(x)
        low, high = (((bound - ball.centre) * self.inverse).nan_to_num(0) for bound in (ball.lower, ball.upper))
        inner = Ball(origin, ball.radius, *self.base.box(origin, ball.radius, low, high), self.base)
        return inner, (x - ball.centre) * self.inverse

    def _back(self, ball: Ball, point: Tensor) -> Tensor:
        return torch.addcmul(ball.centre, self.weights, point).clamp(ball.lower, ball.upper)

    def project(self, ball: Ball, x: Tensor) -> Tensor:
        return self._back(ball, self.base.project(*self._in_units(ball, x)))

    def step(self, ball: Ball, x: Tensor, size: Tensor, gradient: Tensor) -> Tensor:
        return self._back(ball, self.base.step(*self._in_units(ball, x), size, self.weights * gradient))


NormLike = str | float | Norm | type[Norm]

_KNOWN: dict[str, type[Norm]] = {}


def _key(name: object) -> str:
    return str(name).strip().lower().removeprefix("l").removesuffix(".0")


def _known() -> dict[str, type[Norm]]:
    for module in modules_in("art_s2o.threat.norms"):
        importlib.import_module(module)
    return _KNOWN


def names_norm(value: object) -> bool:
    return _key(value) in _known() or ":" in str(value)


def find_norm(value: NormLike) -> Norm:
    """From ART's spellings (``np.inf``, ``2``), RobustBench's (``"Linf"``), a :class:`Norm`, or ``module:Class``."""
    if isinstance(value, Norm):
        return value
    kind = import_object(value) if isinstance(value, str) and ":" in value else _known().get(_key(value), value)
    if not (isinstance(kind, type) and issubclass(kind, Norm)):
        raise ValueError(f"norm must be {' or '.join(repr(known.name) for known in _KNOWN.values())}, not {value!r}")
    return kind()
