"""The threat model: a norm, a radius and the bounds of valid input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from art_s2o.support import hardware
from art_s2o.threat.norm import Ball, NormLike, find_norm
from art_s2o.threat.radii import format_radius, parse_radius

Bounds = Sequence[ArrayLike] | np.ndarray | Tensor

_ROUNDING = 4 * torch.finfo(torch.float32).eps


def as_floats(values: object) -> np.ndarray:
    """A float32 copy of a number, an array, a tensor on any device, or a list of these."""
    if isinstance(values, list | tuple):
        values = [as_floats(value) for value in values]
    return np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float32)


class ThreatModel:
    """What an attacker may do.

    Args:
        eps: The radius, in the units of ``bounds``: a number or text such as ``"8/255"``.
        norm: Linf or L2, in ART's or RobustBench's spelling, or a :class:`Norm` of your own.
        bounds: The lowest and highest valid input. Each is a number, may be infinite, or is an array that
            broadcasts against one sample.

    Attributes:
        too_wide: The radius from which on it is taken for a mistake in the units.
    """

    def __init__(self, eps: float | str, norm: NormLike = "Linf", bounds: Bounds = (0, 1)) -> None:
        self.eps = parse_radius(eps)
        self.norm = find_norm(norm)
        try:
            low, high = (torch.from_numpy(as_floats(bound)) for bound in bounds)
            self.low, self.high = torch.broadcast_tensors(low, high)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"bounds must be a pair (lowest, highest), not {bounds!r}") from None
        span = self.high - self.low
        if not ((span >= 0).all() and (span > 0).any()):
            raise ValueError(f"the lower bound must lie below the upper one, but bounds are {bounds!r}")
        self.too_wide = float(span.max()) if self.norm.per_feature else math.inf
        if self.eps >= self.too_wide:
            raise ValueError(
                f"eps={self.eps:g} spans the whole input range of {span.max():g}. "
                "eps is in the units of the bounds: for 8 grey levels in [0, 1] write 8/255"
            )
        self._placed: dict[torch.device, tuple[Tensor, Tensor]] = {}

    @property
    def bounds(self) -> tuple[ArrayLike, ArrayLike]:
        return self.low.tolist(), self.high.tolist()

    @property
    def arguments(self) -> dict[str, Any]:
        """It as the keywords that attacks and ``evaluate`` take."""
        return {"eps": self.eps, "norm": self.norm, "bounds": self.bounds}

    @property
    def extent(self) -> tuple[float, float]:
        """The lowest and the highest bound over all features."""
        return float(self.low.min()), float(self.high.max())

    def __str__(self) -> str:
        return f"{self.norm.name} {format_radius(self.eps)}"

    def with_eps(self, eps: float) -> "ThreatModel":
        return ThreatModel(eps, self.norm, self.bounds)

    def bounds_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._placed:
            self._placed[device] = self.low.to(device), self.high.to(device)
        return self._placed[device]

    def around(self, x: Tensor, scale: float | Tensor = 1.0) -> Ball:
        """The ball of radius ``scale * eps`` around each sample of ``x``."""
        radius = self.eps * scale if isinstance(scale, Tensor) else x.new_full((), self.eps * scale)
        return Ball(x, radius, *self.norm.box(x, radius, *self.bounds_on(x.device)), self.norm)

    def allows(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Per sample: is ``candidate`` within budget and range, up to float32 rounding? NaN never is."""
        low, high = self.bounds_on(x.device)
        rounding = _ROUNDING * (x.abs() + self.eps)
        in_range = (candidate >= torch.minimum(low, x) - rounding) & (candidate <= torch.maximum(high, x) + rounding)
        distance = self.norm.length(hardware.in_float64(candidate - x - (candidate - x).clamp(-rounding, rounding)))
        return in_range.flatten(1).all(1) & (distance <= self.eps * (1 + 1e-5)).to(x.device)

    def check(self, x: Tensor) -> None:
        """Raise unless ``x`` is finite, lies within the bounds and is in the units that ``eps`` suggests."""
        if not x.isfinite().all():
            raise ValueError("the input contains NaN or infinite values; remove or fill them")
        low, high = self.bounds_on(x.device)
        if low.ndim >= x.ndim + (low.shape[:1] == (1,)) or any(
            size not in (1, wanted) for size, wanted in zip(low.shape[::-1], x.shape[::-1], strict=False)
        ):
            raise ValueError(f"bounds of shape {tuple(low.shape)} do not fit samples of shape {tuple(x.shape[1:])}")
        slack = 1e-5 * torch.maximum(low.abs(), high.abs()).nan_to_num(posinf=1)
        lowest, highest = float(x.min()), float(x.max())
        if (x.amin(0) < low - slack).any() or (x.amax(0) > high + slack).any():
            cure = "Scale it to them, or declare its true bounds and give eps in its own units"
            if lowest >= 0 and 2 < highest <= 255 and self.extent == (0, 1):
                cure = "Divide by 255, which keeps the meaning of eps"
            elif lowest < 0 <= self.extent[0]:
                cure = (
                    "If it is normalised, pass the raw input and put the normalisation in the model "
                    "(art_s2o.network.Normalized, or mean and std), so that eps keeps its meaning"
                )
                cure += "" if x.ndim > 3 else ". Otherwise set the bounds to its range, and give eps in its own units"
            raise ValueError(
                f"the input spans [{lowest:.4g}, {highest:.4g}], outside the bounds "
                f"[{self.extent[0]:g}, {self.extent[1]:g}]. {cure}"
            )
        pixels = lowest >= 0 and 1 < highest <= 255 and (self.extent == (0, 255) or (x.ndim > 2 and highest > 127))
        if self.norm.per_feature and 0 < self.eps < 1 and pixels and torch.equal(x, x.round()):
            raise ValueError(
                f"eps={self.eps:.4g} is less than one level of these whole-number pixels in 0..255. "
                f"eps is in the units of the input: write eps={self.eps * 255:.4g}, or scale the input to [0, 1]"
            )
