"""The state of a user's objective that has no ``state_dict`` of its own."""

from typing import Any

import numpy as np
from torch import Tensor


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor)


def save(owner: Any) -> dict[str, Any]:
    own = getattr(owner, "__dict__", {})
    parts = {name: value.state_dict() for name, value in own.items() if hasattr(value, "load_state_dict")}
    return {name: value for name, value in own.items() if _is_plain(value)} | parts


def restore(owner: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if hasattr(part := getattr(owner, name, None), "load_state_dict"):
            part.load_state_dict(value)  # type: ignore[union-attr]
        else:
            setattr(owner, name, value)
