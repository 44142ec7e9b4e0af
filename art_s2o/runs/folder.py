"""The run folder, as docs/formats.md describes it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from art_s2o import store
from art_s2o.data.sources import dataset_name
from art_s2o.models import create_model
from art_s2o.network import load_weights
from art_s2o.network.weights import weights_file
from art_s2o.randomness import seeded
from art_s2o.settings import Recipe
from art_s2o.threat import ThreatModel

FORMAT_VERSION = 2
_KIND = "art_s2o run"
_DATA = ("shape", "num_classes", "classes", "fingerprint")


@dataclass
class Run:
    """What ``run.json`` holds."""

    folder: Path
    recipe: Recipe
    data: dict[str, Any]
    versions: dict[str, str]
    finished: bool = False
    shortcuts: str | None = None
    code: dict[str, str] = field(default_factory=dict)
    inherited: list[str] = field(default_factory=list)
    split_by_place: bool = False

    @classmethod
    def open(cls, folder: store.StrPath) -> "Run":
        folder = Path(folder)
        if not is_run(folder):
            raise ValueError(f"{folder} is not a run folder: it has no run.json")
        record = store.read_record(folder / "run.json", _KIND, FORMAT_VERSION)
        try:
            data = record["data"] | {key: record["data"][key] for key in _DATA}
            run = cls(folder, Recipe.parse(record["recipe"]), data, record["versions"], record["finished"])
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise ValueError(f"{folder / 'run.json'} is damaged: {error!r}") from None
        run.shortcuts, run.code, run.inherited = (
            record.get("shortcuts"),
            record.get("code", {}),
            record.get("inherited", []),
        )
        run.split_by_place = "test_fingerprint" not in data
        return run

    def save(self) -> None:
        record = {
            "recipe": self.recipe.model_dump(),
            "data": self.data,
            "versions": self.versions,
            "finished": self.finished,
            "shortcuts": self.shortcuts,
            "code": self.code,
            "inherited": self.inherited,
        }
        store.write_record(self.folder / "run.json", _KIND, 1 if self.split_by_place else FORMAT_VERSION, record)

    @property
    def threat(self) -> ThreatModel:
        assert self.recipe.eps is not None
        return ThreatModel(self.recipe.eps, self.recipe.norm, self.recipe.bounds)

    @property
    def dataset(self) -> str | None:
        """The data set's name, also when the data came from a folder that is called so."""
        name = Path(str(self.recipe.data)).name
        return "imagenet" if name.lower() == "imagenet" else dataset_name(name)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def previous_checkpoint(self) -> Path:
        return self.folder / "checkpoint-before.pt"

    @property
    def benchmark(self) -> str | None:
        """The built-in data set that it trains on, if it does."""
        return dataset_name(str(self.recipe.data))

    @property
    def parent(self) -> "Run | None":
        """The other run that it started from, if that is still there."""
        run = run_of(self.recipe.init_weights)
        return None if run is None or run.folder == self.folder.resolve() else run

    @property
    def outside_data(self) -> list[str]:
        """What its weights owe to other data than its own: ``real`` or ``generated`` ones, or being ``pretrained``."""
        recipe = self.recipe
        extra = ["generated" if recipe.extra_generated else "real"] if recipe.extra_data else []
        parent = self.parent if self.split_by_place else None  # format 1 does not store what it inherits
        inherited = self.inherited if parent is None else parent.outside_data
        return sorted({*extra, *["pretrained"] * recipe.pretrained, *inherited})

    @property
    def unfinished(self) -> str | None:
        """A sentence that says so, if it is."""
        return None if self.finished else f"the run {self.folder.resolve().name} has not finished training"

    @property
    def command(self) -> str:
        """The one that resumes it."""
        return "art-s2o train {0} --out {0}".format(shlex.quote(str(self.folder)))

    @property
    def how_to_mend(self) -> str:
        return f"{self.command} restores it"

    @property
    def reports(self) -> Path:
        return self.folder / "reports"

    def weights(self, which: str = "best") -> Path:
        """``best`` falls back on the last weights in a run that has not been validated."""
        if which not in ("best", "last"):
            raise ValueError(f"a run's weights are 'best' or 'last', not {which!r}")
        if (path := self.folder / f"{which}.safetensors").exists():
            return path
        history, last = self.history(), self.folder / "last.safetensors"
        unvalidated = history and not any("validation_robust_accuracy" in record for record in history)
        if last.exists() and (unvalidated or self.recipe.validation_size == 0):
            return last
        if history or last.exists():
            raise ValueError(f"{path} is missing; {self.how_to_mend}")
        raise ValueError(f"{self.folder} has no weights yet: its first epoch has not finished")

    def history(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
        except ValueError:
            raise ValueError(f"{path} is damaged; {self.how_to_mend}") from None

    def save_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        store.write_text(self.folder / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in history))

    def build_model(self, pretrained: bool = False) -> nn.Module:
        recipe = self.recipe
        with seeded(recipe.seed):
            return create_model(
                recipe.model,
                self.data["num_classes"],
                input_shape=self.data["shape"],
                pretrained=pretrained,
                members=recipe.members,
                mean=recipe.mean,
                std=recipe.std,
                **recipe.model_args,
            )


def is_run(folder: store.StrPath) -> bool:
    return (Path(folder) / "run.json").is_file()


def run_of(weights: str | None) -> Run | None:
    """The run that ``weights`` names, or whose own weights or checkpoint file it is."""
    if weights is None:
        return None
    path = weights_file(weights)[0].resolve()
    folder = path.parent if path.name in ("best.safetensors", "last.safetensors", "checkpoint.pt") else path
    return Run.open(folder) if is_run(folder) else None


def has_progress(folder: Path) -> bool:
    """Whether ``folder`` holds a run that has saved anything beside its settings."""
    first = ("run.json", "samples.safetensors", "tensorboard")
    return is_run(folder) and any(path.name not in first for path in folder.glob("[!.]*"))


def _seen_by(folder: Path) -> np.ndarray:
    from art_s2o.runs.splits import Seen  # which needs this module

    return Seen.of(Run.open(folder)).all


def load_model(run_dir: store.StrPath, weights: str = "best") -> nn.Module:
    """A run's model on the CPU and in eval mode: raw input in, logits out.

    Args:
        weights: ``"best"``, by robust validation accuracy, or ``"last"``.
    """
    run = Run.open(run_dir)
    model = run.build_model()
    path = run.weights(weights)
    vars(model)["seen_samples"] = partial(_seen_by, run.folder.resolve())  # for evaluate
    try:
        return load_weights(model, path).eval()
    except ValueError as error:
        raise ValueError(f"{error}; {run.how_to_mend}" if "is damaged" in str(error) else str(error)) from None
