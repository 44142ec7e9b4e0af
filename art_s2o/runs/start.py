"""From a recipe to a run's description, data and first weights."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from art_s2o.data import draws
from art_s2o.data.samples import Samples
from art_s2o.data.sources import Reading, Source, absolute, full_path
from art_s2o.models import fitting_shape, is_timm_name
from art_s2o.network import Normalized, load_weights
from art_s2o.recipes.resuming import Kind, continued
from art_s2o.recipes.settings import Recipe
from art_s2o.runs import first_format
from art_s2o.runs.folder import DataDescription, Run, has_progress, is_run, run_of
from art_s2o.runs.optimization import fine_tuning_rate
from art_s2o.runs.splits import Seen, split, split_again
from art_s2o.support.errors import DamagedFile
from art_s2o.support.imports import code_of
from art_s2o.support.versions import package_versions
from art_s2o.training.plugins import find_plugins


@dataclass
class Start:
    """``seen`` is None for a run of format 1, which stores none."""

    run: Run
    model: nn.Module
    training: Samples
    validation: Samples | None
    extra: Samples | None
    seen: Seen | None


def resolved(recipe: Kind) -> Kind:
    """With absolute paths, and with the settings given to plug-ins as those read them."""
    if recipe.eps is None or recipe.data is None:
        raise ValueError(f"{'eps' if recipe.eps is None else 'data'} is not set; give it in the recipe or as a flag")
    changes = {name: full_path(path) for name in ("extra_data", "init_weights") if (path := getattr(recipe, name))}
    if Path(recipe.model, "config.json").is_file():
        changes["model"] = full_path(recipe.model)
    for kind in find_plugins(recipe.plugins, recipe).values():
        changes |= recipe.part(kind.Settings).model_dump(mode="json", include=set(recipe.model_extra or ()))
    return recipe.model_copy(update=changes | {"data": absolute(recipe.data)})


def _code(recipe: Recipe) -> dict[str, str]:
    names = [
        recipe.method,
        recipe.norm,
        *recipe.plugins,
        *([] if is_timm_name(recipe.model) else recipe.model.split("+")),
    ]
    return {name.strip(): code_of(name.strip()) for name in names if ":" in name}


def _open_data(recipe: Recipe, folder: Path, begun: Run | None) -> tuple[Run, Samples, Samples | None, Samples | None]:
    shape = None if recipe.image_size is None else (3, recipe.image_size, recipe.image_size)
    source = Source(str(recipe.data), shape, reading=Reading(recipe.label, recipe.ignore))
    samples = source.split("train")
    if shape is not None and samples.shape[1:] != shape[1:]:
        raise ValueError(f"image_size applies to folders of images, and these data are arrays of shape {samples.shape}")
    num_classes = len(source.classes) if source.classes else samples.num_classes
    if num_classes < 2:
        raise ValueError(f"{recipe.data} has only one class")
    data = DataDescription(shape=list(samples.shape), num_classes=num_classes, classes=source.classes, fingerprint=[])
    if source.columns:
        data.columns = source.columns
    elif recipe.label or recipe.ignore:
        raise ValueError(f"label and ignore name the columns of a CSV file, and {recipe.data} is none")
    run = Run(folder, recipe, data, package_versions(), code=_code(recipe), base=recipe._provenance.base)
    if not is_timm_name(recipe.model) and ":" in recipe.model:
        data.shape = list(fitting_shape(run.build_model(), samples.shape))
    samples = samples if list(samples.shape) == data.shape else samples.without_channel()
    extra = None
    if recipe.extra_data is not None:
        extra = draws.by_content(
            Source(recipe.extra_data, samples.shape, source.classes, num_classes, run.reading).to_add()
        )
        if extra.num_classes > num_classes:
            raise ValueError(f"the extra data have {extra.num_classes} classes, and the training data {num_classes}")
    data.fingerprint, test = [part.fingerprint() for part in (samples, extra) if part], None
    data.test_fingerprint = None if begun is None else begun.data.test_fingerprint
    if begun is None and not source.benchmark:
        with suppress(ValueError):  # the test set may come later, and evaluating names its faults
            data.test_fingerprint = (test := source.split("test")).fingerprint()
    return run, samples, extra, test


def _fitted_to(samples: Samples, recipe: Recipe, table: bool) -> Recipe:
    """With the batch size, if that was left open, and with a table's columns standardised inside the model."""
    count = min(len(samples), recipe.train_size or len(samples))
    changes: dict[str, object] = {"batch_size": recipe.batch_size or min(128, max(32, 2 ** (count.bit_length() // 2)))}
    if table and recipe.mean is None and recipe.init_weights is None:
        x = np.sort(samples.take(torch.arange(len(samples)))[0].double().numpy(), 0)  # whatever order the rows had
        std = np.where(np.ptp(x, 0), x.std(0), 1)
        changes |= {"mean": x.mean(0).astype(np.float32).tolist(), "std": std.astype(np.float32).tolist()}
    return recipe.model_copy(update=changes)


def _first_weights(run: Run, parent: Run | None) -> nn.Module:
    """Weights come with their normalisation. The recipe may restate it, but not contradict it."""
    recipe = run.recipe
    if parent is not None:
        statistics = {"mean": parent.recipe.mean, "std": parent.recipe.std}
        if recipe.mean is not None and [recipe.mean, recipe.std] != list(statistics.values()):
            raise ValueError(
                f"{parent.folder} was trained with mean={parent.recipe.mean} and std={parent.recipe.std}; "
                "leave mean and std out, and they are carried over"
            )
        run.recipe, run.inherited = recipe.model_copy(update=statistics), parent.outside_data
    model = run.build_model(recipe.pretrained)
    if recipe.init_weights is None:
        return model
    file = parent.weights() if parent and is_run(recipe.init_weights) else recipe.init_weights
    return load_weights(model, file, adopt=recipe.mean is None)


def _in_first_format(recipe: Recipe, begun: Run) -> Start:
    samples = first_format.require(begun, recipe.data)[0]
    extra = first_format.require(begun, recipe.extra_data, part=1)[0] if begun.recipe.extra_data else None
    run = replace(begun, recipe=recipe)
    return Start(run, _model(run, begun), *first_format.split(samples, recipe), extra, None)


def _model(run: Run, begun: Run | None) -> nn.Module:
    if begun is not None and (begun.checkpoint.exists() or begun.previous_checkpoint.exists()):
        model = run.build_model(run.recipe.pretrained and run.recipe.mean is None)
    else:
        model = _first_weights(run, run_of(run.recipe.init_weights))
    if isinstance(model, Normalized) and run.recipe.mean is None:
        statistics = {"mean": model.mean.flatten().tolist(), "std": model.std.flatten().tolist()}
        run.recipe = run.recipe.model_copy(update=statistics)
    return model


def start(recipe: Recipe, folder: Path | None) -> Start:
    """What ``recipe`` trains, going on from the run in ``folder`` if there is one. Writes nothing there."""
    begun = Run.open(folder) if folder is not None and has_progress(folder) else None
    recipe = resolved(recipe)
    if begun is not None:
        cure = f"use another --out, or go on with that one: {begun.command}"
        recipe = continued(recipe, begun.recipe, begun.base, begun.finished, begun.folder, cure)
        if edited := [name for name, code in begun.code.items() if code_of(name) != code]:
            raise ValueError(
                f"{folder} holds a different run: the module of {edited[0]} has been edited since. "
                "Use another --out, or undo the edit"
            )
        if begun.split_by_place:
            return _in_first_format(recipe, begun)
    run, samples, extra, test = _open_data(recipe, folder or Path(), begun)
    if begun is not None and begun.data != run.data:
        raise ValueError(f"{folder} holds a run on different data; use another --out")
    run = run if begun is None else replace(begun, recipe=recipe)
    run.recipe = _fitted_to(samples, recipe, bool(run.data.columns))
    model = _model(run, begun)
    run.recipe = run.recipe.model_copy(update={"lr": recipe.lr or fine_tuning_rate(model)})
    if begun is not None:
        try:
            seen = Seen.of(begun)
            return Start(run, model, *split_again(samples, recipe, seen), extra, seen)
        except DamagedFile as error:
            warnings.warn(f"{error.fault}; it is made anew", stacklevel=2)
    parent = run_of(recipe.init_weights)
    if begun is not None and recipe.init_weights and not Path(recipe.init_weights.partition("#")[0]).exists():
        raise ValueError(f"{recipe.init_weights}, which {folder} started from, is needed again and is gone")
    before = Seen() if parent is None else Seen.of(parent, recipe.data)
    trained = before.trained if extra is None else np.union1d(before.trained, extra.identities)
    training, validation = split(samples, recipe, trained)
    if validation is None and split(samples, recipe)[1] is not None:
        warnings.warn(
            "there is no validation: its samples are among the extra data, or the first weights were trained on them",
            stacklevel=2,
        )
    seen = before.followed_by([training, extra], validation)
    if test is not None and (count := int(draws.among(test, seen.all).sum())):
        warnings.warn(
            f"{count:,} of the {len(test):,} test samples are among those that this run or its first weights learn "
            "from, so evaluate will leave them out",
            stacklevel=2,
        )
    return Start(run, model, training, validation, extra, seen)
