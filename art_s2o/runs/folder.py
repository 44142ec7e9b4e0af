"""The run folder, as docs/formats.md describes it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from art_s2o import store
from art_s2o.data.sources import dataset_name
from art_s2o.models import create_model
from art_s2o.network import load_weights
from art_s2o.randomness import seeded
from art_s2o.settings import Recipe
from art_s2o.threat import ThreatModel

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"
_KIND = "art_s2o run"


@dataclass
class Run:
    """What ``run.json`` holds. ``data`` has the sample ``shape``, ``num_classes``, ``classes`` and ``fingerprint``."""

    folder: Path
    recipe: Recipe
    data: dict[str, Any]
    versions: dict[str, str]
    finished: bool = False
    shortcuts: str | None = None

    @classmethod
    def open(cls, folder: store.StrPath) -> "Run":
        folder = Path(folder)
        if not is_run(folder):
            raise ValueError(f"{folder} is not a run folder: it has no run.json")
        record = store.read_record(folder / "run.json", _KIND, FORMAT_VERSION)
        rest = record["data"], record["versions"], record["finished"], record.get("shortcuts")
        return cls(folder, Recipe.parse(record["recipe"]), *rest)

    def save(self) -> None:
        record = {
            "recipe": self.recipe.model_dump(),
            "data": self.data,
            "versions": self.versions,
            "finished": self.finished,
            "shortcuts": self.shortcuts,
        }
        store.write_record(self.folder / "run.json", _KIND, FORMAT_VERSION, record)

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
        return self.folder / CHECKPOINT

    @property
    def reports(self) -> Path:
        return self.folder / "reports"

    def weights(self, which: str = "best") -> Path:
        """``best`` falls back on the last weights in a run that has not been validated."""
        if which not in ("best", "last"):
            raise ValueError(f"a run's weights are 'best' or 'last', not {which!r}")
        for name in (which, "last"):
            if (path := self.folder / f"{name}.safetensors").exists():
                return path
        raise ValueError(f"{self.folder} has no weights yet: its first epoch has not finished")

    def history(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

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


def has_progress(folder: Path) -> bool:
    """Whether ``folder`` holds a run that has saved anything beside its settings."""
    return is_run(folder) and any(path.name not in ("run.json", "tensorboard") for path in folder.glob("[!.]*"))


def load_model(run_dir: store.StrPath, weights: str = "best") -> nn.Module:
    """A run's model on the CPU and in eval mode: raw input in, logits out.

    Args:
        weights: ``"best"``, by robust validation accuracy, or ``"last"``.
    """
    run = Run.open(run_dir)
    model = run.build_model()
    load_weights(model, run.weights(weights))
    return model.eval()
