"""Which samples a run trains on, validates on and is tested on. ``samples.safetensors`` keeps the first two."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from art_s2o.data import draws
from art_s2o.data.samples import Samples
from art_s2o.data.sources import Source
from art_s2o.recipes.settings import Recipe
from art_s2o.runs import first_format
from art_s2o.runs.folder import Run
from art_s2o.support import store
from art_s2o.support.errors import DamagedFile

_FILE = "samples.safetensors"


def _nothing() -> np.ndarray:
    return np.empty(0, np.int64)


def _union(known: np.ndarray, parts: Iterable[Samples | None]) -> np.ndarray:
    return np.unique(np.concatenate([known, *(part.identities.ravel() for part in parts if part is not None)]))


@dataclass
class Seen:
    """The identities of the samples behind a run's weights.

    Attributes:
        trained: Those that it, or a run that it started from, trained on.
        validated: Those that it chose its best weights by.
        earlier: Those that a run which it started from chose by.
    """

    trained: np.ndarray = field(default_factory=_nothing)
    validated: np.ndarray = field(default_factory=_nothing)
    earlier: np.ndarray = field(default_factory=_nothing)

    @property
    def all(self) -> np.ndarray:
        return np.concatenate([self.trained, self.validated, self.earlier])

    def followed_by(self, trained: Iterable[Samples | None], validation: Samples | None) -> "Seen":
        earlier = np.union1d(self.earlier, self.validated)
        return Seen(_union(self.trained, trained), _union(_nothing(), [validation]), earlier)

    def save(self, run: Run) -> None:
        store.write_weights(run.folder / _FILE, {name: torch.from_numpy(ids) for name, ids in vars(self).items()})

    @classmethod
    def of(cls, run: Run, moved: str | None = None) -> "Seen":
        """A run of format 1 needs its data for this, where they were or at ``moved``."""
        if run.split_by_place:
            recipe = run.recipe
            training, validation = first_format.split(first_format.require(run, moved, recipe.data)[0], recipe)
            extra = first_format.require(run, recipe.extra_data, part=1)[0] if recipe.extra_data else None
            before = cls.of(parent, moved) if (parent := run.parent) else cls()
            return before.followed_by([training, extra], validation)
        try:
            return cls(**{name: ids.numpy() for name, ids in store.read_state(run.folder / _FILE).items()})
        except DamagedFile as error:
            raise DamagedFile(error.fault, f"it says which samples the run has seen, and {run.how_to_mend}") from None


def _rest(samples: Samples, held: np.ndarray, recipe: Recipe) -> tuple[Samples, Samples | None]:
    training, validation = draws.where(samples, ~held), draws.where(samples, held)
    assert training is not None
    return draws.by_content(draws.fair_draw(training, recipe.train_size)), validation and draws.by_content(validation)


def split(samples: Samples, recipe: Recipe, trained: np.ndarray | None = None) -> tuple[Samples, Samples | None]:
    """Hold out the same validation samples for every seed: never more than a fifth, and none of ``trained``."""
    return _rest(samples, draws.hold_out(samples, 5, recipe.validation_size, trained), recipe)


def split_again(samples: Samples, recipe: Recipe, seen: Seen) -> tuple[Samples, Samples | None]:
    return _rest(samples, draws.among(samples, seen.validated), recipe)


def source_of(run: Run, place: str | None = None, label_map: Mapping[str, str] | None = None) -> Source:
    """The run's own data, or those at ``place``, as its model takes them."""
    data, reading = run.data, replace(run.reading, label_map=label_map)
    return Source(place or str(run.recipe.data), data.shape, data.classes, data.num_classes, reading)


def used_by(run: Run) -> tuple[Samples, Samples | None]:
    """The samples of its own data that ``run`` trained and validated on, as far as they are still there."""
    if run.split_by_place:
        return first_format.split(first_format.require(run, run.recipe.data)[0], run.recipe)
    samples, seen = source_of(run).split("train"), Seen.of(run)
    if samples.fingerprint() == run.data.fingerprint[0]:
        return split_again(samples, run.recipe, seen)
    if (training := draws.where(samples, draws.among(samples, seen.trained))) is None:
        raise ValueError(f"none of the samples that {run.folder} trained on is left in {run.recipe.data}; give --data")
    return training, draws.where(samples, draws.among(samples, seen.validated))


def to_test_on(run: Run, place: str | None = None, label_map: Mapping[str, str] | None = None) -> tuple[Samples, bool]:
    """What to test on, in the run's own data or at ``place``, and whether that is the run's own test set."""
    own = place in (None, run.recipe.data)
    if run.split_by_place and not run.benchmark and (found := first_format.find(run, place or str(run.recipe.data))):
        return found[1] or source_of(run, place).split("test"), True
    source = source_of(run, place, label_map)
    if own:
        return source.split("test"), not label_map
    samples = source.to_evaluate()
    if source.undivided and draws.hold_out(samples, 10).any():  # perhaps its own data, moved
        tenth = source.split("test")
        if tenth.fingerprint() == run.data.test_fingerprint:
            return tenth, True
    return samples, samples.fingerprint() == run.data.test_fingerprint
