"""Radii as people write them. Free of torch, so that the command starts quickly."""

import math
from typing import Any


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


def same_radius(first: float, second: float) -> bool:
    """Equal up to float32 rounding. 0.031 is not 8/255."""
    return math.isclose(first, second, rel_tol=1e-6)
