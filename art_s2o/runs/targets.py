"""What a command names, a run, a timm model or a user's own factory, with the data that it may be scored on."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from art_s2o.data import draws
from art_s2o.data.samples import Samples
from art_s2o.data.sources import Reading, Source, absolute, dataset_name
from art_s2o.evaluation.report import Selection
from art_s2o.models import create_model, fitting_shape, is_timm_name
from art_s2o.models.published import is_hugging_face_name, published
from art_s2o.network import load_weights, split_normalization
from art_s2o.recipes.settings import Recipe
from art_s2o.recipes.threats import threat_of
from art_s2o.runs.folder import Run, is_run, run_of
from art_s2o.runs.loading import load_model
from art_s2o.runs.splits import Seen, to_test_on, used_by
from art_s2o.support import store
from art_s2o.threat import ThreatModel

_UNTRAINED = ("art_s2o", "timm", "torchvision")  # packages whose factories give random weights


@dataclass
class Chosen:
    """Samples to score, how they stand to those that the model has seen, and what the user should know of that."""

    samples: Samples
    selection: Selection
    notes: list[str] = field(default_factory=list)


@dataclass
class Target:
    """A model with its test data and threat model. ``label`` tells its reports apart within ``folder``."""

    name: str
    model: nn.Module
    chosen: Chosen
    class_names: list[str] | None
    threat: ThreatModel
    folder: Path
    label: str
    dataset: str | None = None
    architecture: str | None = None

    @property
    def samples(self) -> Samples:
        return self.chosen.samples


def select(
    samples: Samples,
    own: bool,
    benchmark: str | None,
    runs: Sequence[Run],
    count: int | None = None,
    score_training_data: bool = False,
    place: str | None = None,
) -> Chosen:
    """At most ``count`` of the samples, from ``place``, without those that ``runs`` have seen.

    A benchmark's test set stays whole and in order, so that its figures compare with everyone's.
    """
    if count is not None and count < 1:
        raise ValueError(f"samples must be 1 or more, not {count}")
    whole, left_out, notes = bool(benchmark) or score_training_data, 0, []
    try:
        seen = [Seen.of(run, place).all for run in runs]
    except ValueError:
        if not whole:
            raise
        seen, own, notes = [], own and bool(benchmark), ["it is unknown whether the run has seen any of these samples"]
    if seen and not whole:
        cure = "Give other --data, or add --score-training-data to score them on purpose"
        left_out = len(samples) - len(samples := draws.without(samples, np.concatenate(seen), cure))
        notes += draws.left_out(left_out)
    samples = samples.first(count) if benchmark else draws.fair_draw(samples, count)
    if overlap := int(draws.among(samples, np.concatenate(seen)).sum()) if seen else None:
        own &= bool(benchmark)
        notes.append(f"the run trained or validated on {overlap:,} of these samples")
    for run in runs:
        if run.unfinished:
            warnings.warn(run.unfinished, stacklevel=2)
    return Chosen(samples, Selection(own=own, benchmark=benchmark, left_out=left_out, overlap=overlap), notes)


def run_target(
    folder: store.StrPath,
    *,
    weights: str = "best",
    data: str | None = None,
    eps: object = None,
    norm: str | None = None,
    mask: object = None,
    label_map: Mapping[str, str] | None = None,
    validation: bool = False,
    samples: int | None = None,
    score_training_data: bool = False,
    beside: Sequence[Run] = (),
) -> Target:
    """A run's model, on the run's own test data and threat model unless others are given.

    Args:
        validation: Take the samples that it held out of its training data, to choose between settings by.
        beside: Other runs that are scored on the same samples.
    """
    run = Run.open(folder)
    threat, name = run.threat_with(eps=eps, norm=norm, mask=mask), run.folder.resolve().name
    model, place = load_model(folder, weights), None if data is None else absolute(data)
    dataset = run.data_name if place is None else Path(place).name
    target = partial(
        Target,
        name,
        model,
        class_names=run.data.classes,
        threat=threat,
        folder=run.reports,
        label=weights,
        architecture=run.recipe.model,
    )
    if validation:
        if data is not None or (held := used_by(run)[1]) is None:
            raise ValueError("--validation needs a run that held samples out, and takes no --data")
        chose = run.weights(weights).stem == "best" or bool(run.recipe.patience)
        notes = ["these weights were chosen on these samples, so the figures may be too high"] * chose
        chosen = Chosen(draws.fair_draw(held, samples), Selection(validation=True), notes)
        return target(chosen, dataset=f"the validation samples of {dataset}")
    test, is_own = to_test_on(run, place, label_map)
    if list(test.shape) != run.data.shape:
        shape = tuple(run.data.shape)
        raise ValueError(f"the run was trained on samples of shape {shape}, and these have {test.shape}")
    benchmark = run.benchmark if place is None else dataset_name(place)
    selection = select(test, is_own, benchmark, [run, *beside], samples, score_training_data, place)
    return target(selection, dataset=dataset)


def _pretrained(
    name: str, num_classes: int | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> nn.Module:
    model = create_model(name, pretrained=True, mean=mean, std=std)
    net = split_normalization(model)[0]
    if not getattr(net, "has_own_head", True):
        raise ValueError(f"{name} has no trained head; fine-tune it first, or give --weights")
    if (outputs := net.num_classes) != (num_classes or outputs) or not outputs:
        raise ValueError(
            f"the pretrained {name} has {outputs} outputs, and any other head would be random; give --weights"
        )
    return model


def named_target(
    name: str,
    *,
    weights: str | None,
    data: str | None,
    eps: object,
    norm: str | None,
    mask: object = None,
    label: str | None = None,
    label_map: Mapping[str, str] | None = None,
    validation: bool = False,
    bounds: tuple[float, float] | None = None,
    samples: int | None = None,
    score_training_data: bool = False,
    beside: Sequence[Run] = (),
    num_classes: int | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Target:
    """Anything that ``create_model`` builds. Without ``weights`` a published model gets its pretrained ones.

    A weights file that lies in its run brings that run's normalisation and classes, and what it has seen.
    """
    if ":" not in name and Path(name).exists() and not is_hugging_face_name(name):
        raise ValueError(f"{name} is not a run folder: it has no run.json. Pass a weights file with --weights")
    if data is None or eps is None or validation:
        raise ValueError(f"{name} is not a run folder; to evaluate it as a model's name, give --data and --eps")
    is_published, run = is_timm_name(name) or is_hugging_face_name(name), run_of(weights)
    members = [member.strip() for member in name.split("+")]
    blank = any(":" not in member or member.partition(":")[0].partition(".")[0] in _UNTRAINED for member in members)
    if weights is None and not is_published and blank:
        raise ValueError(f"{name} has no pretrained weights; give --weights")
    reading = run.reading if run else Reading(label)
    shape: Sequence[int] | None = None if image_size is None else (3, image_size, image_size)
    model, classes = None, None
    if is_published and weights is None:
        model = _pretrained(name, num_classes, mean=mean, std=std)
        net: Any = split_normalization(model)[0]
        known, reading = published(net), Reading(trained_on=False)
        shape, classes, num_classes = shape or known.shape, known.classes, net.num_classes
    elif run is not None:
        shape, classes, num_classes = shape or run.data.shape, run.data.classes, run.data.num_classes
        mean, std = (run.recipe.mean, run.recipe.std) if mean is None and std is None else (mean, std)
    source = Source(absolute(data), shape, classes, num_classes, replace(reading, label_map=label_map))
    test = source.to_evaluate()
    recipe = Recipe.parse({"bounds": bounds or ({} if source.columns else (0, 1))})
    threat = threat_of(recipe, test.shape, source.columns, eps=eps, norm=norm, mask=mask)
    if model is None:
        num_classes = num_classes or (len(source.classes) if source.classes else test.num_classes)
        model = create_model(
            name, num_classes, input_shape=test.shape, mean=mean, std=std, min_side=run.recipe.min_side if run else None
        )
    if weights is not None:
        model = load_weights(model, weights, adopt=mean is None)
    if not is_published and ":" in name and fitting_shape(model, test.shape) != test.shape:
        test = test.without_channel()
    runs = [*beside] if run is None else [run, *beside]
    selection = select(test, False, source.benchmark, runs, samples, score_training_data, source.place)
    stem = Path(weights).stem if weights else name
    return Target(name, model.eval(), selection, source.classes, threat, Path(), stem, Path(source.place).name, name)


def open_target(name: str, *, weights: str | None, model_options: dict[str, Any], **options: Any) -> Target:
    """``model_options`` describe a model that is no run."""
    if not is_run(name):
        return named_target(name, weights=weights, **model_options, **options)
    if given := [key for key, value in model_options.items() if value is not None]:
        raise ValueError(f"a run knows its own {given[0].replace('_', ' ')}; leave --{given[0].replace('_', '-')} out")
    return run_target(name, weights=weights or "best", **options)
