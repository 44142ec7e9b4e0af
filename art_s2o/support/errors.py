"""Errors that callers may want to catch by name. Any other bad input raises ValueError."""


class NonFiniteLoss(RuntimeError):
    """Training diverged. The model is left with the weights from the start of that epoch."""


class InertRegularizer(RuntimeError, ValueError):
    """S²O would have no effect as it is being used."""


class NotRobustEnough(Exception):
    """A model failed ``evaluate --fail-under``."""


class DamagedFile(ValueError):
    """A stored file is missing or unsound. ``fault`` says so without the ``cure`` that the message ends with."""

    def __init__(self, fault: str, cure: str = "") -> None:
        super().__init__(f"{fault}; {cure}" if cure else fault)
        self.fault = fault
