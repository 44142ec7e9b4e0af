"""The saved state of a user's objective or plug-in that says nothing of its own about it."""

import numpy as np
from torch import Tensor

from art_s2o.support.store import State


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor)


class Stateful:
    def state_dict(self) -> State:
        """What a run saves of it: by default its numbers, tensors, arrays and modules, also in lists and dicts."""
        own = getattr(self, "__dict__", {})
        parts = {name: value.state_dict() for name, value in own.items() if hasattr(value, "load_state_dict")}
        return {name: value for name, value in own.items() if _is_plain(value)} | parts

    def load_state_dict(self, state: State) -> None:
        """Take up what :meth:`state_dict` gave. Tensors come on the device of training."""
        for name, value in state.items():
            if load := getattr(getattr(self, name, None), "load_state_dict", None):
                load(value)
            else:
                setattr(self, name, value)
