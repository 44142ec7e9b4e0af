"""The run folder, as docs/formats.md describes it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field
from torch import nn

from art_s2o.data.sources import Reading, dataset_name
from art_s2o.models import create_model
from art_s2o.network.weights import weights_file
from art_s2o.recipes import is_run
from art_s2o.recipes.settings import Recipe
from art_s2o.recipes.threats import threat_of
from art_s2o.support import migrations, store
from art_s2o.support.errors import DamagedFile
from art_s2o.support.randomness import seeded
from art_s2o.support.records import Keyed, Record
from art_s2o.threat import ThreatModel


class DataDescription(Keyed):
    """A run's data. The fingerprints are of the training data and then of any extra data."""

    shape: list[int]
    num_classes: int
    classes: list[str] | None
    fingerprint: list[str]
    test_fingerprint: str | None = None
    columns: list[str] | None = None


@dataclass
class Run(Record):
    """A run folder, and what its ``run.json`` holds. ``base`` is the shipped recipe that it rests on."""

    kind, version = "art_s2o run", 2

    folder: Annotated[Path, Field(exclude=True)]
    recipe: Annotated[Recipe, BeforeValidator(lambda fields: Recipe.parse(migrations.settings(fields)))]
    data: DataDescription
    versions: dict[str, str]
    finished: bool = False
    shortcuts: str | None = None
    code: dict[str, str] = field(default_factory=dict)
    inherited: list[str] = field(default_factory=list)
    base: str | None = None

    @classmethod
    def open(cls, folder: store.StrPath) -> Self:
        if not is_run(folder):
            raise ValueError(f"{folder} is not a run folder: it has no run.json")
        return cls.load(Path(folder, "run.json"), folder=Path(folder))

    def write(self) -> None:
        self.save(self.folder / "run.json", **({"format_version": 1} if self.split_by_place else {}))

    @property
    def split_by_place(self) -> bool:
        """It is of format 1."""
        return "test_fingerprint" not in self.data.model_fields_set

    @property
    def threat(self) -> ThreatModel:
        return self.threat_with()

    def threat_with(self, **changes: object) -> ThreatModel:
        """With another ``eps``, ``norm`` or ``mask``, as a recipe gives them."""
        return threat_of(self.recipe, self.data.shape, self.data.columns, **changes)

    @property
    def reading(self) -> Reading:
        return Reading(self.recipe.label, self.recipe.ignore, self.data.columns)

    @property
    def data_name(self) -> str:
        return self.dataset or Path(str(self.recipe.data)).name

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
            raise DamagedFile(f"{path} is missing", self.how_to_mend)
        raise ValueError(f"{self.folder} has no weights yet: its first epoch has not finished")

    def history(self) -> list[store.State]:
        path = self.folder / "metrics.jsonl"
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
        except ValueError:
            raise DamagedFile(f"{path} is damaged", self.how_to_mend) from None

    def save_history(self, history: Sequence[Mapping[str, object]]) -> None:
        store.write_text(self.folder / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in history))

    def build_model(self, pretrained: bool = False) -> nn.Module:
        recipe = self.recipe
        with seeded(recipe.seed):
            return create_model(
                recipe.model,
                self.data.num_classes,
                input_shape=self.data.shape,
                pretrained=pretrained,
                members=recipe.members,
                min_side=recipe.min_side,
                mean=recipe.mean,
                std=recipe.std,
                **recipe.model_args,
            )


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
