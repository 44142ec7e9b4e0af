"""The interface of an export format: a function ``write`` from an :class:`Order` to what was :class:`Written`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from art_s2o.evaluation import CorruptionReport, Report
from art_s2o.support.imports import import_object, modules_in
from art_s2o.threat import Bounds, ThreatModel


@dataclass
class Order:
    """All that a run knows of the model that is to be exported.

    Attributes:
        model: On the CPU and in eval mode. It takes raw input within ``bounds``, in samples of ``input_shape``.
        name: It is safe as a file's name.
        out: The folder to write in.
        threat: With eps in the units of input in [0, 1].
        report: The best one on these weights, if there is any.
        outside_data: Which of ``real``, ``generated`` and ``pretrained`` the weights owe something to.
        caveat: A sentence that has to go with the export, such as that the run is unfinished.
        details: The command's flags for a submission, such as ``title``.
        corruptions: The report to submit, if the board is that of common corruptions.
        columns: The names of a table's features.
    """

    model: nn.Module
    name: str
    out: Path
    input_shape: list[int]
    bounds: Bounds
    class_names: list[str] | None
    dataset: str
    threat: ThreatModel
    report: Report | None
    outside_data: list[str]
    caveat: str | None
    overwrite: bool
    details: dict[str, Any]
    corruptions: CorruptionReport | None = None
    columns: list[str] | None = None


class Written(NamedTuple):
    """The export's main file, lines for the user, and whether the board's evaluation would complete it."""

    path: Path
    notes: Sequence[str] = ()
    lacks_figure: bool = False


def find_format(name: str) -> Callable[[Order], Written]:
    """By the name of a module in ``formats``, or as ``module:function``."""
    known = {module.rpartition(".")[2]: f"{module}:write" for module in modules_in("art_s2o.export.formats")}
    if ":" not in known.get(name, name):
        raise ValueError(f"unknown format {name!r}; use {', '.join(known)} or module:function")
    return import_object(known.get(name, name))
