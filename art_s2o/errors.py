"""Errors that callers may want to catch by name. Any other bad input raises ValueError."""


class NonFiniteLoss(RuntimeError):
    """Training diverged. The model is left with the weights from the start of that epoch."""


class InertRegularizer(RuntimeError, ValueError):
    """S²O would have no effect as it is being used."""
