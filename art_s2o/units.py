"""Radii and norms as people write them. Free of torch, so that the command starts quickly."""

import math
from typing import Any, Literal

Norm = Literal["Linf", "L2"]


def parse_radius(value: Any, name: str = "eps") -> float:
    """Read a number, or text such as ``"8/255"``, as a finite length that is not negative."""
    try:
        if isinstance(value, str) and "/" in value:
            numerator, denominator = value.split("/")
            radius = float(numerator) / float(denominator)
        else:
            radius = float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        raise ValueError(f"{name} must be one number or a fraction such as '8/255', not {value!r}") from None
    if isinstance(value, bool) or not 0 <= radius < math.inf:
        raise ValueError(f"{name} must be a finite number, zero or more, not {value!r}")
    return radius


def format_radius(radius: float) -> str:
    """Write whole multiples of 1/255 below one as such, and anything else as a decimal."""
    levels = radius * 255
    if 0 < radius < 1 and abs(levels - round(levels)) < 1e-5 and round(levels) % 51:
        return f"{round(levels)}/255"
    return f"{radius:.6g}"


def parse_norm(value: Any) -> Norm:
    """Read ART's spellings (``np.inf``, ``"inf"``, ``2``) and RobustBench's (``"Linf"``, ``"L2"``) in any case."""
    text = str(value).strip().lower().removeprefix("l")
    if text == "inf":
        return "Linf"
    if text in ("2", "2.0"):
        return "L2"
    raise ValueError(f"norm must be 'Linf' or 'L2' (or np.inf or 2), not {value!r}")
