"""An ensemble's white-box report, with the transfer between its members and from other models beside it."""

from collections.abc import Mapping
from typing import Any

from art_s2o.adapters.classifier import as_module, bounds_of
from art_s2o.evaluation.evaluate import evaluate, unseen_by
from art_s2o.evaluation.report import Report
from art_s2o.evaluation.transfer import transfer
from art_s2o.network import members_of


def evaluate_ensemble(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sources: Mapping[str, Any] | None = None,
    transfer_attack: Any = "pgd-50",
    **options: Any,
) -> Report:
    """:func:`evaluate`, and then ``report.between_members`` and ``report.black_box``. The data are read thrice.

    Args:
        model: An :class:`art_s2o.Ensemble`. A single model has no table between members.
        sources: Separately trained models by name, on which the black-box examples are made.
        **options: Those of :func:`evaluate`. ``report.robust_accuracy`` stays the white-box figure.
    """
    report, x = evaluate(model, x, y, **options), unseen_by([model], x)[0]
    shared: dict[str, Any] = {key: options[key] for key in ("eps", "norm", "device", "seed") if key in options}
    shared |= {"bounds": bounds_of(model, options.get("bounds")), "attack": transfer_attack}
    shared["batch_size"] = report.setup["batch_size"]
    if len(members := members_of(as_module(model))) > 1:
        named = {f"member {number}": member for number, member in enumerate(members, 1)}
        report.between_members = transfer(named, x, y, **shared)
    if sources:
        report.black_box = transfer(sources, x, y, targets={"this model": model}, **shared)
    return report
