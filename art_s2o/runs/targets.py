"""What a command names, a run, a timm model or a user's own factory, with the data that it may be scored on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from art_s2o import store
from art_s2o.data import draws
from art_s2o.data.samples import Samples
from art_s2o.data.sources import Source, absolute, dataset_name
from art_s2o.models import create_model, fitting_shape, is_timm_name
from art_s2o.network import load_weights, split_normalization
from art_s2o.runs.folder import Run, is_run, load_model, run_of
from art_s2o.runs.splits import Seen, to_test_on
from art_s2o.threat import ThreatModel
from art_s2o.units import parse_norm

_UNTRAINED = ("art_s2o", "timm", "torchvision")  # packages whose factories give random weights


@dataclass
class Selection:
    """Samples to score, and how they stand to those that the model has seen.

    Attributes:
        own: They are of the run's own test set.
        benchmark: The built-in set whose test set they are.
        left_out: How many were dropped because the run trained or validated on them.
        overlap: How many such are scored; None if that is unknown.
    """

    samples: Samples
    own: bool = False
    benchmark: str | None = None
    left_out: int = 0
    overlap: int | None = None
    notes: list[str] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("own", "benchmark", "left_out", "overlap")}


@dataclass
class Target:
    """A model with its test data and threat model. ``label`` tells its reports apart within ``folder``."""

    name: str
    model: nn.Module
    selection: Selection
    class_names: list[str] | None
    threat: ThreatModel
    folder: Path
    label: str

    @property
    def samples(self) -> Samples:
        return self.selection.samples


def select(
    offered: Selection,
    runs: Sequence[Run],
    count: int | None = None,
    score_training_data: bool = False,
    place: str | None = None,
) -> Selection:
    """At most ``count`` of the samples, from ``place``, without those that ``runs`` have seen.

    A benchmark's test set stays whole and in order, so that its figures compare with everyone's.
    """
    if count is not None and count < 1:
        raise ValueError(f"samples must be 1 or more, not {count}")
    whole, samples = bool(offered.benchmark) or score_training_data, offered.samples
    chosen = Selection(samples, offered.own, offered.benchmark)
    try:
        seen = [Seen.of(run, place).all for run in runs]
    except ValueError:
        if not whole:
            raise
        seen, chosen.own = [], bool(offered.benchmark) and offered.own
        chosen.notes.append("it is unknown whether the run has seen any of these samples")
    if seen and not whole:
        cure = "Give other --data, or add --score-training-data to score them on purpose"
        chosen.samples = draws.without(samples, np.concatenate(seen), cure)
        chosen.left_out = len(samples) - len(chosen.samples)
        chosen.notes += draws.left_out(chosen.left_out)
    chosen.samples = chosen.samples.first(count) if offered.benchmark else draws.fair_draw(chosen.samples, count)
    if seen:
        chosen.overlap = int(draws.among(chosen.samples, np.concatenate(seen)).sum())
    if chosen.overlap:
        chosen.own &= bool(offered.benchmark)
        chosen.notes.append(f"the run trained or validated on {chosen.overlap:,} of these samples")
    for run in runs:
        if run.unfinished:
            warnings.warn(run.unfinished, stacklevel=2)
    return chosen


def run_target(
    folder: store.StrPath,
    *,
    weights: str = "best",
    data: str | None = None,
    eps: float | str | None = None,
    norm: str | None = None,
    samples: int | None = None,
    score_training_data: bool = False,
    beside: Sequence[Run] = (),
) -> Target:
    """A run's model, on the run's own test data and threat model unless others are given.

    Args:
        beside: Other runs that are scored on the same samples.
    """
    run = Run.open(folder)
    own = run.threat
    if eps is None and norm is not None and parse_norm(norm) != own.norm:
        raise ValueError(f"the run's eps is for {own.norm}; give --eps for {parse_norm(norm)}")
    threat = ThreatModel(own.eps if eps is None else eps, norm or own.norm, own.bounds)
    place = None if data is None else absolute(data)
    test, is_own = to_test_on(run, place)
    if list(test.shape) != run.data["shape"]:
        shape = tuple(run.data["shape"])
        raise ValueError(f"the run was trained on samples of shape {shape}, and these have {test.shape}")
    offered = Selection(test, is_own, run.benchmark if place is None else dataset_name(place))
    selection = select(offered, [run, *beside], samples, score_training_data, place)
    name = run.folder.resolve().name
    return Target(name, load_model(folder, weights), selection, run.data["classes"], threat, run.reports, weights)


def _pretrained(name: str, num_classes: int | None, **statistics: Any) -> nn.Module:
    model = create_model(name, pretrained=True, **statistics)
    if (outputs := split_normalization(model)[0].num_classes) != (num_classes or outputs) or not outputs:
        raise ValueError(
            f"the pretrained {name} has {outputs} outputs, and any other head would be random; give --weights"
        )
    return model


def named_target(
    name: str,
    *,
    weights: str | None,
    data: str | None,
    eps: float | str | None,
    norm: str | None,
    bounds: tuple[float, float] | None = None,
    samples: int | None = None,
    score_training_data: bool = False,
    beside: Sequence[Run] = (),
    num_classes: int | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Target:
    """Anything that ``create_model`` builds. Without ``weights`` a timm model gets its pretrained ones.

    A weights file that lies in its run brings that run's normalisation and classes, and what it has seen.
    """
    if ":" not in name and Path(name).exists():
        raise ValueError(f"{name} is not a run folder: it has no run.json. Pass a weights file with --weights")
    if data is None or eps is None:
        raise ValueError(f"{name} is not a run folder; to evaluate it as a model's name, give --data and --eps")
    from_timm, run = is_timm_name(name), run_of(weights)
    members = [member.strip() for member in name.split("+")]
    blank = any(":" not in member or member.partition(":")[0].partition(".")[0] in _UNTRAINED for member in members)
    if weights is None and not from_timm and blank:
        raise ValueError(f"{name} has no pretrained weights; give --weights")
    threat = ThreatModel(eps, norm or "Linf", bounds or (0, 1))
    shape: Any = None if image_size is None else (3, image_size, image_size)
    model, classes = None, None
    if from_timm and weights is None:
        model = _pretrained(name, num_classes, mean=mean, std=std)
        net: Any = split_normalization(model)[0]
        shape, num_classes = shape or net.pretrained_cfg["input_size"], net.num_classes
    elif run is not None:
        shape, classes, num_classes = shape or run.data["shape"], run.data["classes"], run.data["num_classes"]
        mean, std = (run.recipe.mean, run.recipe.std) if mean is None and std is None else (mean, std)
    source = Source(absolute(data), shape, classes, num_classes)
    test = source.to_evaluate()
    if model is None:
        num_classes = num_classes or (len(source.classes) if source.classes else test.num_classes)
        model = create_model(name, num_classes, input_shape=test.shape, mean=mean, std=std)
    if weights is not None:
        model = load_weights(model, weights, adopt=mean is None)
    if not from_timm and ":" in name and fitting_shape(model, test.shape) != test.shape:
        test = test.without_channel()
    runs = [*beside] if run is None else [run, *beside]
    selection = select(Selection(test, False, source.benchmark), runs, samples, score_training_data, source.place)
    label = Path(weights).stem if weights else name
    return Target(name, model.eval(), selection, source.classes, threat, Path(), label)


def open_target(name: str, *, weights: str | None, model_options: dict[str, Any], **options: Any) -> Target:
    """``model_options`` describe a model that is no run."""
    if not is_run(name):
        return named_target(name, weights=weights, **model_options, **options)
    if given := [key for key, value in model_options.items() if value is not None]:
        raise ValueError(f"a run knows its own {given[0].replace('_', ' ')}; leave --{given[0].replace('_', '-')} out")
    return run_target(name, weights=weights or "best", **options)
