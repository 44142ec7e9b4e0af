"""Evaluating a command's target into report files."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from art_s2o.data.images import ImageFiles
from art_s2o.evaluation import (
    CorruptionReport,
    Report,
    TransferTable,
    evaluate_corruptions,
    evaluate_ensemble,
    transfer,
)
from art_s2o.network import fingerprint
from art_s2o.runs.examples import check_place, save_examples
from art_s2o.runs.folder import Run
from art_s2o.runs.loading import load_model
from art_s2o.runs.targets import Target
from art_s2o.support import hardware, store
from art_s2o.support.group import join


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
    if examples is not None:
        check_place(target, examples)
    parts = [
        target.label,
        *attacks,
        str(target.threat).partition(" on ")[0].replace(" ", "-"),
        str(len(target.samples)),
    ]
    parts += [f"from_{other[:4]}" for other in theirs]
    stem = re.sub(r"[^\w.+=-]+", "_", "-".join(parts))[:150]
    folder = target.folder if out is None else out.parent
    # An evaluation that finishes removes its own state, and must not take an unfinished one's with it.
    settings = [list(attacks), str(target.threat), target.threat.eps, sorted(options.items()), theirs]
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
        setup.dataset, setup.architecture = target.dataset, target.architecture or setup.architecture
        if isinstance(files := target.samples.x, ImageFiles):
            for example in report.examples:
                example["file"] = files.name(int(target.samples.locate(torch.tensor(example["index"]))))
        report.warnings[:0] = target.chosen.notes
        keys = ("weights_fingerprint", "code_fingerprint", "data_fingerprint", "bounds", "selection")
        name = f"{stem}-{tag(settings, [setup[key] for key in keys])}"
        path = folder / f"{name if out is None else out.name.removesuffix('.json').removesuffix('.html')}.json"
        if group.rank == 0:
            if examples is not None:
                report.saved_examples = save_examples(target, report, examples, place)
            report.save(path)
            report.save_html(path.with_suffix(".html"), f"Robustness of {target.name}")
            shutil.rmtree(state, ignore_errors=True)
    return report, path


def corruptions_of_run(
    name: store.StrPath, weights: str | None, folder: Path, out: Path | None, device: str | None, **options: Any
) -> tuple[CorruptionReport, Path]:
    """Evaluate on the corrupted images in ``folder``, and write the report to ``out``, or else into the run."""
    run, place = Run.open(name), hardware.choose_device(device)
    report = evaluate_corruptions(
        load_model(name, weights or "best"), folder, bounds=run.threat.bounds, device=place, **options
    )
    path = out or run.folder / f"corruptions-{tag(report.weights_fingerprint, report.data_fingerprint)}.json"
    report.save(path)
    return report, path


def transfer_between(
    target: Target, others: Sequence[Path], attack: str, device: str | None, **options: Any
) -> TransferTable:
    """The source-by-target table of ``target`` and other runs, on the target's data."""
    models = {target.name: target.model} | {str(folder): load_model(folder) for folder in others}
    options |= target.threat.arguments
    return transfer(models, target.samples, attack=attack, device=hardware.choose_device(device), **options)
