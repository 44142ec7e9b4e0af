"""An ensemble's white-box report, with the transfer between its members and from other models beside it."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from art_s2o.adapters.classifier import Model, as_module, bounds_of
from art_s2o.data.samples import Data
from art_s2o.evaluation.evaluate import evaluate
from art_s2o.evaluation.inputs import unseen_by
from art_s2o.evaluation.report import Report
from art_s2o.evaluation.transfer import transfer
from art_s2o.network import members_of


def evaluate_ensemble(
    model: Model,
    x: Data,
    y: ArrayLike | None = None,
    *,
    sources: Mapping[str, Model] | None = None,
    transfer_attack: object = "pgd-50",
    **options: Any,
) -> Report:
    """The report of :func:`evaluate`, with the transfer tables ``between_members`` and ``black_box`` filled in.

    The data are read once for each of the three.

    Args:
        model: An :class:`art_s2o.Ensemble`. A single model has no table between members.
        sources: Separately trained models by name, on which the black-box examples are made.
        transfer_attack: The attack that makes the examples for both tables.
        **options: Those of :func:`evaluate`. ``report.robust_accuracy`` stays the white-box figure.
    """
    report, members = evaluate(model, x, y, **options), members_of(as_module(model))
    shared: dict[str, Any] = {key: options[key] for key in ("eps", "norm", "mask", "device", "seed") if key in options}
    shared |= {"bounds": bounds_of(model, options.get("bounds")), "attack": transfer_attack}
    shared["batch_size"] = report.setup.batch_size
    if len(members) > 1:
        named = {f"member {number}": member for number, member in enumerate(members, 1)}
        report.between_members = transfer(named, unseen_by([model], x)[0], y, **shared)
    if sources:
        report.black_box = transfer(sources, x, y, targets={"this model": model}, **shared)
    return report
