"""Radii as people write them. Free of torch, so that the command starts quickly."""

import math
from collections.abc import Mapping
from typing import Any

from art_s2o.support.reading import read_yaml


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


def read_entries(value: Any, name: str) -> Any:
    """What a flag's text stands for: ``KEY=VALUE,...``, ``[...]``, ``{...}`` or a ``.npy`` file."""
    if isinstance(value, str) and value.lower().endswith(".npy"):
        import numpy as np

        try:
            value = np.load(value)
        except (OSError, ValueError, EOFError) as error:
            raise ValueError(f"cannot read {name} from {value}: {error}") from None
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return read_yaml(value.encode(), name)
    if isinstance(value, str) and "=" in value:
        pairs = [item.rpartition("=")[::2] for item in value.split(",")]
        if len(entries := {key.strip(): text for key, text in pairs}) < len(pairs):
            raise ValueError(f"{name} names something twice in {value!r}")
        return entries
    return value.tolist() if hasattr(value, "tolist") else value


def parse_eps(value: Any, name: str = "eps") -> Any:
    """One radius, or nested lists of them, or a dictionary of either."""
    if isinstance(value := read_entries(value, name), Mapping):
        return {key: parse_eps(part, f"{name} of {key}") for key, part in value.items()}
    return [parse_eps(part, name) for part in value] if isinstance(value, list | tuple) else parse_radius(value, name)


def largest_radius(value: Any, name: str = "eps") -> float:
    """Of one radius, or of an array of them."""
    radii = parse_eps(value, name)
    return max(map(largest_radius, radii), default=0) if isinstance(radii, list) else parse_radius(radii, name)


def format_radius(radius: float) -> str:
    """Write whole multiples of 1/255 below one as such, and anything else as a decimal."""
    levels = radius * 255
    if 0 < radius < 1 and abs(levels - round(levels)) < 1e-5 and round(levels) % 51:
        return f"{round(levels)}/255"
    if 0.2 < levels < 8 and abs(4 * levels - round(4 * levels)) < 1e-5:  # as on a curve
        return f"{round(4 * levels) / 4:g}/255"
    return f"{radius:.6g}"


def same_radius(first: float, second: float) -> bool:
    """Equal up to float32 rounding. 0.031 is not 8/255."""
    return math.isclose(first, second, rel_tol=1e-6)
