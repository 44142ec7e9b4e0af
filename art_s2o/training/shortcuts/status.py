"""Saying which shortcuts a run takes, and why it leaves any."""

from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from art_s2o.network import device_of, supernets
from art_s2o.support import hardware
from art_s2o.training.settings import ShortcutSettings

Status = dict[str, str | None]  # each shortcut, with the reason why it is off, or None if it is on


def why_not_compiled(model: nn.Module, settings: ShortcutSettings) -> str | None:
    if supernets(model):
        return "a supernet changes at every update"
    if settings.compile is False:
        return "compile is false"
    if settings.compile is None and not settings.shortcuts:
        return "shortcuts is false"
    return hardware.describe(device_of(model)).why_no_compiling(asked=bool(settings.compile))


def in_one_line(statuses: Iterable[Status]) -> str:
    """A shortcut counts as off if any member of an ensemble goes without it."""
    merged: Status = {}
    for status in statuses:
        merged |= {name: merged.get(name) or reason for name, reason in status.items()}
    by_reason = defaultdict(list)
    for name, reason in merged.items():
        by_reason[reason].append(name)
    on = ", ".join(by_reason.pop(None, ["none"]))
    off = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
    return f"Shortcuts on: {on}. Off: {off or 'none'}."
