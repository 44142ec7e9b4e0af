"""Following, or changing, the torch operations that run within a block."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode


class Call(NamedTuple):
    """One operation, not yet run."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def argument(self, place: int, name: str, default: object = None) -> Any:
        """An argument, whether it was given by place or by name."""
        return self.args[place] if len(self.args) > place else self.kwargs.get(name, default)


class Intercept(TorchFunctionMode):
    """Within its block, every operation goes through :meth:`handle`, which gives the result."""

    def handle(self, call: Call) -> object:
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return self.handle(Call(getattr(func, "__name__", ""), func, args, kwargs or {}))
