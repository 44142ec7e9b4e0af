"""The official AutoAttack, from pyautoattack, one of its attacks at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn import functional

from art_s2o.adapters.guard import Proxy, UnitBox, guarded
from art_s2o.adapters.norms import norm_for, why_not
from art_s2o.network import Forward
from art_s2o.threat import ThreatModel

STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
PARTS = (*STANDARD, "apgd-dlr", "fab")
_FEWEST_CLASSES = {"apgd-t": 4, "apgd-dlr": 3}
_SMALLEST_SIDE = 6


def obstacle(name: str, num_classes: int, shape: tuple[int, ...], threat: ThreatModel) -> str | None:
    """Why this attack cannot run on such a problem, if it cannot."""
    if reason := why_not("AutoAttack", threat):
        return reason
    if num_classes < _FEWEST_CLASSES.get(name, 2):
        return f"{name} needs at least {_FEWEST_CLASSES[name]} classes"
    if name == "square" and (len(shape) != 3 or min(shape[1:]) < _SMALLEST_SIDE):
        return f"square needs CHW images of at least {_SMALLEST_SIDE} pixels a side"
    return None


def _rows_to_add(shape: tuple[int, ...], threat: ThreatModel) -> int:
    """But at Linf, Square lays its first tiles by the height alone. On many sizes they overhang, and it fails."""
    if len(shape) != 3 or norm_for("AutoAttack", threat) == "Linf" or (tile := shape[1] // 5) < 2:
        return 0
    return -shape[1] % 5 if any(shape[1] % 5 // 2 > side % tile for side in shape[1:]) else 0


def departures(num_classes: int, shape: tuple[int, ...], threat: ThreatModel) -> list[str]:
    """Each way in which the suite has to differ from the standard one on such a problem."""
    reasons = [reason for name in STANDARD if (reason := obstacle(name, num_classes, shape, threat))]
    if not obstacle("square", num_classes, shape, threat) and (rows := _rows_to_add(shape, threat)):
        reasons.append(
            f"the official Square fails on this image size, so it was given {rows} more rows, which the model ignores"
        )
    if num_classes < 10:
        reasons.append(f"there are {num_classes - 1} target classes and not 9")
    if not all(bound.unique().numel() == 1 and bound.isfinite().all() for bound in (threat.low, threat.high)):
        reasons.append("the bounds are not one finite range")
    return reasons


@contextmanager
def _collecting(messages: list[str]) -> Iterator[None]:
    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            messages.append("pyautoattack: " + record.getMessage().partition(" See flags_doc")[0])
        return record.levelno < logging.WARNING

    logger = logging.getLogger("auto-attack")
    logger.addFilter(collect)
    try:
        yield
    finally:
        logger.removeFilter(collect)


class Part:
    """One attack with the standard suite's settings. The suite's own checks add to ``warnings``."""

    def __init__(self, name: str, threat: ThreatModel, num_classes: int, seed: int) -> None:
        self.name, self.threat, self.num_classes, self.seed = name, threat, num_classes, seed
        self.warnings: list[str] = []

    def __call__(self, model: Forward, x: Tensor, y: Tensor) -> Tensor:
        from pyautoattack import AutoAttack

        box, rows = UnitBox(self.threat, x), _rows_to_add(x.shape[1:], self.threat) if self.name == "square" else 0

        def decode(padded: Tensor) -> Tensor:
            return box.decode(padded[:, :, : padded.shape[2] - rows])

        proxy, inputs = Proxy(model, x.device, decode), functional.pad(box.encode(x), (0, 0, 0, rows))
        norm = norm_for("AutoAttack", self.threat)
        suite = AutoAttack(proxy, norm=norm, eps=box.eps, version="standard", seed=self.seed, device=x.device)
        suite.attacks_to_run = [self.name]
        for targeted in (suite.apgd_targeted, suite.fab):
            targeted.n_target_classes = min(targeted.n_target_classes, self.num_classes - 1)
        with guarded(model, x.device), _collecting(self.warnings):
            return decode(suite.run_standard_evaluation(inputs, y, batch_size=len(x))[0])
