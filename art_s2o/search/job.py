"""A whole search in a folder, which the same call resumes."""

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from art_s2o import distributed, store
from art_s2o.models.registry import find_architecture
from art_s2o.models.robnet import Supernet
from art_s2o.network import split_normalization
from art_s2o.randomness import seeded
from art_s2o.runs.folder import Run, has_progress, load_model
from art_s2o.runs.splits import used_by
from art_s2o.runs.train import plan, train
from art_s2o.search import space
from art_s2o.search.page import render_search_page
from art_s2o.search.result import Candidate, SearchResult
from art_s2o.search.scoring import Judge
from art_s2o.settings import Recipe, Search
from art_s2o.training import monitor

RESULT = "search.json"


def _supernet(model: torch.nn.Module) -> Supernet:
    net = split_normalization(model)[0]
    assert isinstance(net, Supernet)
    return net


def _supernet_recipe(settings: Search) -> Recipe:
    if not (find_architecture(settings.model) and settings.model.endswith("_supernet")) or settings.members > 1:
        raise ValueError(f"a search needs one model named robnet_WIDTH_DEPTH_supernet, not {settings.model!r}")
    if settings.validation_size == 0 or settings.patience:
        raise ValueError("a search ranks on validation data and trains to the end; set validation_size and no patience")
    fields = settings.model_dump(include=set(Recipe.model_fields))
    # The whole supernet's accuracy means nothing, so it is validated only where the loop insists: at the end.
    own = {
        "model_args": settings.model_args | {"free": settings.cells == "free"},
        "validation_interval": settings.epochs,
    }
    return Recipe.parse(fields | own | {"compile": False})


def _claim(folder: Path, result: SearchResult) -> None:
    begun = (folder / RESULT).exists() and (
        has_progress(folder / "supernet") or SearchResult.load(folder / RESULT).candidates
    )
    if not begun:
        result.save(folder / RESULT)
    stored = SearchResult.load(folder / RESULT).settings
    for name, value in Search.parse(stored).model_dump(mode="json", exclude={"data", "extra_data"}).items():
        if value != (new := result.settings[name]):
            raise ValueError(
                f"{folder} holds a different search, with {name}={value!r} and not {new!r}; use another --out"
            )


def _spread(
    folder: Path, stage: str, texts: Mapping[int, str], work: Callable[[str], Any], progress: bool
) -> dict[int, Any]:
    """``work`` on each text, shared between the ranks. Each answer is kept as soon as it is known."""
    mine, answers = list(texts)[distributed.rank() :: distributed.world_size()], {}
    hidden = not progress or distributed.rank() > 0
    with distributed.alone():
        for number in tqdm(mine, stage, unit="candidate", disable=hidden):
            path = folder / "candidates" / f"{number}-{stage}.pt"
            if (saved := store.read_spare(path)) is None:
                store.write_state(path, saved := {texts[number]: work(texts[number])})
            answers[number] = saved[texts[number]]
    return {number: answer for part in distributed.gather(answers) for number, answer in part.items()}


def _judge(run: Run, settings: Search, device: torch.device) -> Judge:
    training, validation = used_by(run)
    if validation is None:
        raise ValueError("there are too few samples to hold any out for ranking")
    supernet = _supernet(load_model(run.folder, "last"))
    return Judge(run, supernet, settings, training.resident(device), validation.resident(device), device)


def search(
    settings: Search, out: store.StrPath, *, device: str | torch.device | None = None, progress: bool = True
) -> SearchResult:
    """Train the supernet, filter its candidates by FSP distance, fine-tune the rest and rank them."""
    folder, device, recipe = Path(out), distributed.choose_device(device), _supernet_recipe(settings)
    store.check_free(folder, RESULT, "a search")
    distributed.join(device)
    blank = _supernet(plan(recipe, device, folder / "supernet").build_model())
    drawn = space.draw(blank, settings)
    texts = {number: space.text_of(blank, codes) for number, codes in enumerate(drawn)}
    result = SearchResult(settings.model_dump(mode="json"), [])
    with store.locked(folder, active=distributed.rank() == 0), seeded(settings.seed):
        if distributed.rank() == 0:
            _claim(folder, result)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", monitor.AT_CHANCE)  # its BatchNorm statistics fit no one architecture
            run = train(recipe, folder / "supernet", device=device, progress=progress)
        distributed.gather(None)  # the weights are written
        judge = _judge(run, settings, device)
        distances = _spread(folder, "filter", texts, judge.distance, progress)
        order = sorted(texts, key=lambda number: (math.isnan(distances[number]), distances[number]))
        kept = {number: texts[number] for number in order[: max(1, round(settings.keep * len(order)))]}
        accuracies = _spread(folder, "fine-tune", kept, judge.accuracies, progress)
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
        if distributed.rank() == 0:
            result.save(folder / RESULT)
            store.write_text(folder / "search.html", render_search_page(result, folder.resolve().name))
    return result
