"""Evaluating a command's target into report files."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from art_s2o.evaluation import Report, TransferTable, evaluate_ensemble, transfer
from art_s2o.network import fingerprint
from art_s2o.runs.loading import load_model
from art_s2o.runs.targets import Target
from art_s2o.support import hardware, store
from art_s2o.support.group import join
from art_s2o.threat import format_radius


def tag(*settings: object) -> str:
    """For a file's name, so that other settings never replace it."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


def evaluate_target(
    target: Target,
    attacks: Sequence[str] = ("fast",),
    *,
    out: Path | None = None,
    examples: Path | None = None,
    sources: Sequence[Path] = (),
    device: str | None = None,
    **options: Any,
) -> tuple[Report, Path]:
    """Evaluate, resumably, and write ``NAME.json`` and ``NAME.html``. Gives the report and the JSON file's path.

    The default name holds all that sets the report apart, so one evaluation never replaces another.
    """
    place, group = join(device)
    others = {str(folder): load_model(folder) for folder in sources}
    own, theirs = fingerprint(target.model), list(map(fingerprint, others.values()))
    if own in theirs:
        raise ValueError("a black-box source must be trained separately, and one of these is the model itself")
    parts = [
        target.label,
        *attacks,
        target.threat.norm.name,
        format_radius(target.threat.eps),
        str(len(target.samples)),
    ]
    parts += [f"from_{other[:4]}" for other in theirs]
    stem = re.sub(r"[^\w.+=-]+", "_", "-".join(parts))[:150]
    folder = target.folder if out is None else out.parent
    # An evaluation that finishes removes its own state, and must not take an unfinished one's with it.
    settings = [list(attacks), target.threat.eps, sorted(options.items()), theirs]
    key = tag(settings, own, target.samples.fingerprint(), examples is None)
    state = folder / f".{stem}-{key}.state"
    with store.locked(state, active=group.rank == 0):
        report = evaluate_ensemble(
            target.model,
            target.samples,
            **target.threat.arguments,
            attacks=list(attacks),
            device=place,
            class_names=target.class_names,
            keep_adversarial=examples is not None,
            state=state,
            sources=others,
            share=True,
            **options,
        )
        setup = report.setup
        setup.selection = target.chosen.selection
        report.warnings[:0] = target.chosen.notes
        keys = ("weights_fingerprint", "code_fingerprint", "data_fingerprint", "bounds", "selection")
        name = f"{stem}-{tag(settings, [setup[key] for key in keys])}"
        path = folder / f"{name if out is None else out.name.removesuffix('.json').removesuffix('.html')}.json"
        if group.rank == 0:
            report.save(path)
            report.save_html(path.with_suffix(".html"), f"Robustness of {target.name}")
            if examples is not None:
                with store.atomic(examples) as file:
                    np.savez(file, x=np.asarray(report.adversarial), y=np.asarray(report.labels))
            shutil.rmtree(state, ignore_errors=True)
    return report, path


def transfer_between(
    target: Target, others: Sequence[Path], attack: str, device: str | None, **options: Any
) -> TransferTable:
    """The source-by-target table of ``target`` and other runs, on the target's data."""
    models = {target.name: target.model} | {str(folder): load_model(folder) for folder in others}
    options |= target.threat.arguments
    return transfer(models, target.samples, attack=attack, device=hardware.choose_device(device), **options)
