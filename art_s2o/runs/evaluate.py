"""Evaluating what the command names: a run, a timm model or a user's own factory."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from art_s2o import distributed, store
from art_s2o.data.samples import Samples
from art_s2o.data.sources import absolute, open_split, open_test
from art_s2o.evaluation import Report, TransferTable, evaluate_ensemble, transfer
from art_s2o.models import create_model, is_timm_name
from art_s2o.network import fingerprint, load_weights, split_normalization
from art_s2o.runs.folder import Run, is_run, load_model
from art_s2o.threat import ThreatModel
from art_s2o.units import format_radius, parse_norm


@dataclass
class Target:
    """A model with its test data and threat model. ``label`` tells its reports apart within ``folder``."""

    name: str
    model: nn.Module
    samples: Samples
    class_names: list[str] | None
    threat: ThreatModel
    folder: Path
    label: str


def _first(samples: Samples, count: int | None) -> Samples:
    if count is not None and count < 1:
        raise ValueError(f"samples must be 1 or more, not {count}")
    return samples.first(count)


def run_target(
    folder: store.StrPath,
    *,
    weights: str = "best",
    data: str | None = None,
    eps: float | str | None = None,
    norm: str | None = None,
    samples: int | None = None,
) -> Target:
    """A run's model, on the run's own test data and threat model unless others are given."""
    run = Run.open(folder)
    own = run.threat
    if eps is None and norm is not None and parse_norm(norm) != own.norm:
        raise ValueError(f"the run's eps is for {own.norm}; give --eps for {parse_norm(norm)}")
    threat = ThreatModel(own.eps if eps is None else eps, norm or own.norm, own.bounds)
    shape, classes = run.data["shape"], run.data["classes"]
    if data is None or absolute(data) == run.recipe.data:
        test, _ = open_split(str(run.recipe.data), "test", shape, classes)
    else:
        test, _ = open_test(data, shape, classes)
    if list(test.shape) != shape:
        raise ValueError(f"the run was trained on samples of shape {tuple(shape)}, and these have {test.shape}")
    name = run.folder.resolve().name
    return Target(name, load_model(folder, weights), _first(test, samples), classes, threat, run.reports, weights)


def named_target(
    name: str,
    *,
    weights: str | None,
    data: str | None,
    eps: float | str | None,
    norm: str | None,
    bounds: tuple[float, float] | None = None,
    samples: int | None = None,
    num_classes: int | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Target:
    """Anything that ``create_model`` builds. Without ``weights`` a timm model gets its pretrained ones."""
    if ":" not in name and Path(name).exists():
        raise ValueError(f"{name} is not a run folder: it has no run.json. Pass a weights file with --weights")
    if data is None or eps is None:
        raise ValueError(f"{name} is not a run folder; to evaluate it as a model's name, give --data and --eps")
    from_timm = is_timm_name(name)
    if weights is None and not from_timm and ":" not in name:
        raise ValueError(f"{name} has no pretrained weights; give --weights")
    threat = ThreatModel(eps, norm or "Linf", bounds or (0, 1))
    shape = None if image_size is None else (3, image_size, image_size)
    model = (
        create_model(name, num_classes, pretrained=True, mean=mean, std=std) if from_timm and weights is None else None
    )
    if model is not None and shape is None:
        shape = split_normalization(model)[0].pretrained_cfg["input_size"]  # type: ignore[assignment,index]
    test, classes = open_test(data, shape, None)
    if model is None:
        num_classes = num_classes or (len(classes) if classes else test.num_classes)
        model = create_model(name, num_classes, input_shape=test.shape, mean=mean, std=std)
    if weights is not None:
        load_weights(model, weights)
    label = Path(weights).stem if weights else name
    return Target(name, model.eval(), _first(test, samples), classes, threat, Path(), label)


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
    place = distributed.choose_device(device)
    distributed.join(place)
    others = {str(folder): load_model(folder) for folder in sources}
    if fingerprint(target.model) in map(fingerprint, others.values()):
        raise ValueError("a black-box source must be trained separately, and one of these is the model itself")
    parts = [target.label, *attacks, target.threat.norm, format_radius(target.threat.eps), str(len(target.samples))]
    parts += [f"from_{fingerprint(other)[:4]}" for other in others.values()]
    stem = re.sub(r"[^\w.+=-]+", "_", "-".join(parts))[:150]
    folder = target.folder if out is None else out.parent
    # An evaluation that finishes removes its own state, and must not take an unfinished one's with it.
    key = repr([fingerprint(target.model), target.samples.fingerprint(), examples is None, sorted(options.items())])
    state = folder / f".{stem}-{hashlib.sha256(key.encode()).hexdigest()[:8]}.state"
    with store.locked(state, active=distributed.rank() == 0):
        report = evaluate_ensemble(
            target.model,
            target.samples,
            eps=target.threat.eps,
            norm=target.threat.norm,
            bounds=target.threat.bounds,
            attacks=list(attacks),
            device=place,
            class_names=target.class_names,
            keep_adversarial=examples is not None,
            state=state,
            sources=others,
            **options,
        )
        setup = report.setup
        seed = f"-seed{setup['seed']}" if setup["seed"] else ""
        name = f"{stem}-{setup['weights_fingerprint'][:4]}{setup['data_fingerprint'][:4]}{seed}"
        path = folder / f"{name if out is None else out.name.removesuffix('.json').removesuffix('.html')}.json"
        if distributed.rank() == 0:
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
    threat = target.threat
    place: torch.device = distributed.choose_device(device)
    return transfer(
        models,
        target.samples,
        eps=threat.eps,
        norm=threat.norm,
        bounds=threat.bounds,
        attack=attack,
        device=place,
        **options,
    )


def open_target(name: str, *, weights: str | None, model_options: dict[str, Any], **options: Any) -> Target:
    """``model_options`` describe a model that is no run."""
    if not is_run(name):
        return named_target(name, weights=weights, **model_options, **options)
    if given := [key for key, value in model_options.items() if value is not None]:
        raise ValueError(f"a run knows its own {given[0].replace('_', ' ')}; leave --{given[0].replace('_', '-')} out")
    return run_target(name, weights=weights or "best", **options)
