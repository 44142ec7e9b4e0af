"""A whole search in a folder, which the same call resumes."""

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from tqdm.auto import tqdm

from art_s2o.models.registry import find_architecture
from art_s2o.models.robnet import Supernet
from art_s2o.network import split_normalization
from art_s2o.recipes.resuming import continued
from art_s2o.recipes.settings import Recipe, SearchRecipe
from art_s2o.runs.folder import Run, has_progress
from art_s2o.runs.loading import load_model
from art_s2o.runs.splits import used_by
from art_s2o.runs.start import resolved
from art_s2o.runs.train import plan, train
from art_s2o.search import space
from art_s2o.search.result import Candidate, SearchResult
from art_s2o.search.scoring import Judge
from art_s2o.support import migrations, store
from art_s2o.support.group import Group, join
from art_s2o.support.hardware import DeviceLike
from art_s2o.support.randomness import seeded
from art_s2o.training.monitors import AT_CHANCE

RESULT = "search.json"
T = TypeVar("T")


def _supernet(model: torch.nn.Module) -> Supernet:
    net = split_normalization(model)[0]
    assert isinstance(net, Supernet)
    return net


def _supernet_recipe(settings: SearchRecipe) -> Recipe:
    if not (find_architecture(settings.model) and settings.model.endswith("_supernet")) or settings.members > 1:
        raise ValueError(f"a search needs one model named robnet_WIDTH_DEPTH_supernet, not {settings.model!r}")
    if settings.validation_size == 0 or settings.patience:
        raise ValueError("a search ranks on validation data and trains to the end; set validation_size and no patience")
    fields = settings.model_dump(exclude=SearchRecipe.model_fields.keys() - Recipe.model_fields.keys())
    # The whole supernet's accuracy means nothing, so it is validated only where the loop insists: at the end.
    own = {
        "model_args": settings.model_args | {"free": settings.cells == "free"},
        "validation_interval": settings.epochs,
    }
    return Recipe.parse(fields | own | {"compile": False})


def _has_begun(folder: Path) -> bool:
    return (folder / RESULT).exists() and (
        has_progress(folder / "supernet") or bool(SearchResult.load(folder / RESULT).candidates)
    )


def _continued(asked: SearchRecipe, folder: Path) -> tuple[SearchRecipe, str | None]:
    """The settings to go on with, and the shipped recipe that they rest on."""
    if not _has_begun(folder):
        return asked, asked._provenance.base
    stored = SearchResult.load(folder / RESULT)
    settings, finished = resolved(SearchRecipe.parse(migrations.settings(stored.settings))), bool(stored.candidates)
    return continued(resolved(asked), settings, stored.base, finished, folder, "use another --out"), stored.base


def _spread(
    folder: Path, stage: str, texts: Mapping[int, str], work: Callable[[str], T], group: Group, progress: bool
) -> dict[int, T]:
    """``work`` on each text, shared between the ranks. Each answer is kept as soon as it is known."""
    mine, answers = list(texts)[group.rank :: group.size], {}
    for number in tqdm(mine, stage, unit="candidate", disable=not progress or group.rank > 0):
        path = folder / "candidates" / f"{number}-{stage}.pt"
        if (saved := store.read_spare(path)) is None:
            store.write_state(path, saved := {texts[number]: work(texts[number])})
        answers[number] = saved[texts[number]]
    return {number: answer for part in group.gather(answers) for number, answer in part.items()}


def _judge(run: Run, settings: SearchRecipe, device: torch.device) -> Judge:
    training, validation = used_by(run)
    if validation is None:
        raise ValueError("there are too few samples to hold any out for ranking")
    supernet = _supernet(load_model(run.folder, "last"))
    return Judge(run, supernet, settings, training.resident(device), validation.resident(device), device)


def search(
    settings: SearchRecipe, out: store.StrPath, *, device: DeviceLike = None, progress: bool = True
) -> SearchResult:
    """Search the RobNet space (Guo et al., 2020) in the folder ``out``, going on from what it holds.

    It trains the supernet, filters the candidates by FSP distance, fine-tunes the rest, and gives their ranking.

    Args:
        settings: From :func:`art_s2o.recipes.load_search`.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
    """
    store.check_free(folder := Path(out), RESULT, "a search")
    settings, base = _continued(settings, folder)
    recipe, (device, group) = _supernet_recipe(settings), join(device)
    blank = _supernet(plan(recipe, device, folder / "supernet").build_model())
    drawn = space.draw(blank, settings)
    texts = {number: space.text_of(blank, codes) for number, codes in enumerate(drawn)}
    result = SearchResult(settings.model_dump(mode="json"), [], base)
    with store.locked(folder, active=group.rank == 0), seeded(settings.seed):
        if group.rank == 0 and not _has_begun(folder):
            result.save(folder / RESULT)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", AT_CHANCE)  # its BatchNorm statistics fit no one architecture
            run = train(recipe, folder / "supernet", device=device, progress=progress)
        group.gather(None)  # the weights are written
        judge = _judge(run, settings, device)
        distances = _spread(folder, "filter", texts, judge.distance, group, progress)
        order = sorted(texts, key=lambda number: (math.isnan(distances[number]), distances[number]))
        kept = {number: texts[number] for number in order[: max(1, round(settings.keep * len(order)))]}
        accuracies = _spread(folder, "fine-tune", kept, judge.accuracies, group, progress)
        result.candidates = [
            Candidate(
                texts[number],
                space.count_parameters(blank, codes),
                space.density(codes),
                space.direct_share(codes),
                distances[number],
                *accuracies.get(number, ()),
            )
            for number, codes in enumerate(drawn)
        ]
        if group.rank == 0:
            result.save(folder / RESULT)
            store.write_text(folder / "search.html", result.page(folder.resolve().name))
    return result
