"""The threat model: a norm, radii, a mask and the bounds of valid input."""

import copy
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from art_s2o.support import hardware
from art_s2o.threat.norm import Ball, Norm, NormLike, find_norm
from art_s2o.threat.radii import format_radius, parse_eps

Bounds = Sequence[ArrayLike] | np.ndarray | Tensor
Eps = ArrayLike | Tensor | Mapping[Any, ArrayLike | Tensor]

_ROUNDING = 4 * torch.finfo(torch.float32).eps


def as_floats(values: object) -> np.ndarray:
    """A float32 copy of a number, an array, a tensor on any device, or a list of these."""
    if isinstance(values, list | tuple):
        values = [as_floats(value) for value in values]
    return np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float32)


def _array(values: object, name: str) -> Tensor:
    try:
        return torch.from_numpy(as_floats(values))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of numbers with a regular shape") from None


def _as_mask(values: object) -> Tensor:
    mask = _array(values, "the mask")
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("the mask must hold only 0 and 1, or False and True; give a radius per feature as eps")
    if not mask.any():
        raise ValueError("the mask is all zero, so nothing may change; put 1 where the attacker may")
    return mask.bool()


def _fits(values: Tensor, x: Tensor) -> bool:
    """Whether they broadcast to one sample of the batch."""
    pairs = zip(values.shape[::-1], (1, *x.shape[1:])[::-1], strict=False)
    return values.ndim <= x.ndim and all(size in (1, wanted) for size, wanted in pairs)


class ThreatModel:
    """What an attacker may do.

    Args:
        eps: The radius, in the units of ``bounds``: a number or text such as ``"8/255"``. An array that broadcasts to
            one sample stretches the norm's unit ball by those radii. A dictionary from norms to either is a union.
        norm: Linf, L2 or L1, in ART's or RobustBench's spelling, or a :class:`Norm` of your own.
        bounds: The lowest and highest valid input. Each is a number, may be infinite, or is an array that
            broadcasts against one sample.
        mask: 1 where the input may change. It broadcasts to one sample, or has a row for each and the input's axes.

    Attributes:
        eps: The largest radius. Like ``norm`` and :meth:`around`, it is of a union's first member.
        too_wide: The radius from which on it is taken for a mistake in the units.
    """

    def __init__(
        self, eps: Eps, norm: NormLike = "Linf", bounds: Bounds = (0, 1), mask: ArrayLike | Tensor | None = None
    ) -> None:
        radii, self._union = parse_eps(eps), list[ThreatModel]()
        if isinstance(radii, dict):
            members = [ThreatModel(part, name, bounds, mask) for name, part in radii.items()]
            if not members or len({each.norm.name for member in members for each in member.members}) != len(members):
                raise ValueError("a union names each of its norms once, as in {'Linf': '8/255', 'L1': 12}")
            (norm, radii), self._union = next(iter(radii.items())), members if len(members) > 1 else []
        self.norm: Norm = find_norm(norm)
        self.mask = None if mask is None else _as_mask(mask)
        self.radii = _array(radii, "eps") if isinstance(radii, list) else None
        if self.radii is not None and not self.radii.numel():
            raise ValueError("eps is an empty array")
        self.eps: float = float(np.max(radii))
        try:
            low, high = (torch.from_numpy(as_floats(bound)) for bound in bounds)
            self.low, self.high = torch.broadcast_tensors(low, high)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"bounds must be a pair (lowest, highest), not {bounds!r}") from None
        span = self.high - self.low
        if not ((span >= 0).all() and (span > 0).any()):
            raise ValueError(f"the lower bound must lie below the upper one, but bounds are {bounds!r}")
        self._weights = self._weigh()
        self.too_wide = float(span.max()) * (1 + 1e-6 * self.is_stretched) if self.norm.per_feature else math.inf
        self._check_width()
        self._placed: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._norms: dict[torch.device, tuple[Norm, Tensor]] = {}

    def _weigh(self) -> Tensor | None:
        """Each entry's radius as a share of eps; None if that is one everywhere."""
        weights = torch.ones(()) if self.radii is None or not self.eps else self.radii / self.radii.max()
        if self.mask is not None:
            try:
                weights = weights * self.mask
            except RuntimeError:
                shapes = tuple(self.mask.shape), tuple(weights.shape)
                raise ValueError("a mask of shape {} does not fit eps of shape {}".format(*shapes)) from None
        if not weights.any():
            raise ValueError("eps is zero wherever the mask allows a change, so nothing may change")
        return None if (weights == 1).all() else weights

    @property
    def members(self) -> list["ThreatModel"]:
        """Those of a union; else itself alone."""
        return self._union or [self]

    @property
    def is_stretched(self) -> bool:
        """Whether features differ in how far they may move."""
        return self._weights is not None

    @property
    def is_plain(self) -> bool:
        """Whether ``norm`` and ``eps`` say it all."""
        return not (self.is_stretched or self._union)

    @property
    def bounds(self) -> tuple[ArrayLike, ArrayLike]:
        return self.low.tolist(), self.high.tolist()

    @property
    def arguments(self) -> dict[str, Any]:
        """It as the keywords that attacks and ``evaluate`` take."""
        eps = {member.norm: member.eps if member.radii is None else member.radii for member in self.members}
        own = {"eps": eps if self._union else eps[self.norm], "norm": self.norm, "bounds": self.bounds}
        return own | ({} if self.mask is None else {"mask": self.mask})

    @property
    def extent(self) -> tuple[float, float]:
        """The lowest and the highest bound over all features."""
        return float(self.low.min()), float(self.high.max())

    def __str__(self) -> str:
        """No two threats read alike: radii and masks are named by a hash."""
        if self._union:
            return " or ".join(sorted(map(str, self._union), reverse=True))
        if (weights := self._weights) is None:
            return f"{self.norm.name} {format_radius(self.eps)}"
        shape = "x".join(map(str, weights.shape)).removeprefix("1x")
        digest = hashlib.sha256(shape.encode() + weights.numpy().tobytes()).hexdigest()[:8]
        size = f"{'' if (weights == weights.round()).all() else 'up to '}{format_radius(self.eps)}"
        return f"{self.norm.name} {size} on {int(weights.count_nonzero()):,} of {weights.numel():,} entries ({digest})"

    def with_eps(self, eps: float) -> "ThreatModel":
        """All radii changed in proportion, so that :attr:`eps` is this."""
        changed, factor = copy.copy(self), eps / (self.eps or 1)
        changed.eps, changed.radii = eps, None if self.radii is None or not self.eps else self.radii * factor
        changed._union = [member.with_eps(member.eps * factor) for member in self._union]
        changed._check_width()
        return changed

    def with_mask(self, mask: ArrayLike | None) -> "ThreatModel":
        """With that mask in place of its own, if one is given."""
        arguments = self.arguments | {"mask": mask}
        return self if mask is None else ThreatModel(**cast(dict[str, Any], arguments))

    def _check_width(self) -> None:
        if self.eps >= self.too_wide:
            raise ValueError(
                f"eps={self.eps:g} spans the whole input range of {(self.high - self.low).max():g}. "
                "eps is in the units of the bounds: for 8 grey levels in [0, 1] write 8/255"
            )

    def has_rows(self, x: Tensor) -> bool:
        """Whether each sample of a batch like ``x`` has a mask of its own."""
        return self.mask is not None and self.mask.ndim == x.ndim and len(self.mask) > 1

    def check_rows(self, x: Tensor, count: int | None) -> None:
        """Raise unless masks per sample, if there are any, are for ``count`` samples like those of ``x``."""
        if self.mask is not None and self.has_rows(x) and len(self.mask) != count:
            samples = "an unknown number of" if count is None else f"{count:,}"
            raise ValueError(f"there are {len(self.mask):,} masks for {samples} samples; give one for all, or one each")

    def _changed(self, x: Tensor, change: Callable[[Tensor], Tensor]) -> "ThreatModel":
        if self.mask is None or not self.has_rows(x):
            return self
        part = copy.copy(self)
        part.mask, part._norms = change(self.mask), {}
        part._weights = None if self._weights is None else change(self._weights)
        part._union = [member._changed(x, change) for member in self._union]
        return part

    def at(self, rows: Tensor | slice, x: Tensor) -> "ThreatModel":
        """For those ``rows`` of data like ``x``. It differs only where each sample has its own mask."""
        return self._changed(x, lambda values: values[rows.to(values.device) if isinstance(rows, Tensor) else rows])

    def for_any(self, x: Tensor) -> "ThreatModel":
        """For other samples like those of ``x``: whatever any one mask allows."""
        return self._changed(x, lambda values: values.amax(0, keepdim=True))

    def to(self, device: torch.device, x: Tensor) -> "ThreatModel":
        """With any masks per sample on ``device``, so that :meth:`at` does not wait for it."""
        return self._changed(x, lambda values: values.to(device))

    def bounds_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._placed:
            self._placed[device] = self.low.to(device), self.high.to(device)
        return self._placed[device]

    def geometry(self, device: torch.device) -> tuple[Norm, Tensor]:
        """The norm, stretched, and each entry's radius as a share of eps."""
        if device not in self._norms:
            weights = torch.ones((), device=device) if self._weights is None else self._weights.to(device)
            self._norms[device] = self.norm.stretched(weights) if self.is_stretched else self.norm, weights
        return self._norms[device]

    def around(self, x: Tensor, scale: float | Tensor = 1.0) -> Ball:
        """The ball of radius ``scale * eps`` around each sample of ``x``."""
        radius = self.eps * scale if isinstance(scale, Tensor) else x.new_full((), self.eps * scale)
        norm = self.geometry(x.device)[0]
        return Ball(x, radius, *norm.box(x, radius, *self.bounds_on(x.device)), norm)

    def anywhere(self, x: Tensor, data: Tensor) -> Ball:
        """Around ``x``, all valid input. Where that is unbounded, far beyond the ``data``."""
        low, high = self.bounds_on(x.device)
        if self.is_stretched:  # the features may each have their own unit
            far = 20 * (data.abs().amax(0) + self.eps * self.for_any(x).geometry(x.device)[1])
        else:
            far = 10 * (data.max() - data.min() + self.eps)
        span, box = (high - low).where((high - low).isfinite(), far), find_norm("Linf")
        return Ball(x, span, *box.box(x, span, low, high), box)

    def allows(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Per sample: is ``candidate`` within budget and range, up to float32 rounding? NaN never is."""
        if self._union:
            return torch.stack([member.allows(x, candidate) for member in self._union]).any(0)
        (low, high), (norm, weights), delta = self.bounds_on(x.device), self.geometry(x.device), candidate - x
        rounding = _ROUNDING * (x.abs() + self.eps * weights)
        in_range = (candidate >= torch.minimum(low, x) - rounding) & (candidate <= torch.maximum(high, x) + rounding)
        rounding = rounding.minimum(_ROUNDING * (x.abs() + delta.abs()))
        delta = delta - delta.clamp(-rounding, rounding)
        in_range &= (weights > 0) | (delta == 0)
        return in_range.flatten(1).all(1) & (norm.length(hardware.in_float64(delta)) <= self.eps * (1 + 1e-5)).to(
            x.device
        )

    def check(self, x: Tensor) -> None:
        """Raise unless ``x`` is finite, lies within the bounds and is in the units that ``eps`` suggests."""
        if not x.isfinite().all():
            raise ValueError("the input contains NaN or infinite values; remove or fill them")
        low, high = self.bounds_on(x.device)
        mask = self.mask[:1] if self.mask is not None and self.has_rows(x) else self.mask
        for name, values in (("bounds", low), ("a mask", mask), *(("eps", member.radii) for member in self.members)):
            if values is not None and not _fits(values, x):
                shape = tuple((self.mask if values is mask and self.mask is not None else values).shape)
                verb = "do" if values is low else "does"
                raise ValueError(f"{name} of shape {shape} {verb} not fit samples of shape {tuple(x.shape[1:])}")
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
        if any(m.norm.per_feature and 0 < m.eps < 1 for m in self.members) and pixels and torch.equal(x, x.round()):
            raise ValueError(
                f"eps={self.eps:.4g} is less than one level of these whole-number pixels in 0..255. "
                f"eps is in the units of the input: write eps={self.eps * 255:.4g}, or scale the input to [0, 1]"
            )
