"""A recipe's training FLOPs, by torch's counter: every pass of every update, and the optimiser's beside them.

Validation and the check for a collapse are left out, as in the published figures.
"""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch.utils.flop_counter import FlopCounterMode

from art_s2o.data.sources import open_split
from art_s2o.recipes.settings import Recipe
from art_s2o.runs.splits import split
from art_s2o.runs.train import train
from art_s2o.training.monitors import AT_CHANCE
from art_s2o.training.plugin import Plugin, Step


class Flops(NamedTuple):
    passes: float
    optimizer: float


class Counting(Plugin):
    """Writes each update's two counts on a line of the file ``counts``."""

    class Settings(Plugin.Settings):
        counts: str = ""

    @contextmanager
    def around_step(self, step: Step) -> Iterator[None]:
        with FlopCounterMode(display=False) as counter:
            self._total = counter.get_total_flops
            yield
        with open(self.settings.counts, "a") as file:
            print(self._passes, self._total() - self._passes, file=file)
        del self._total

    def weight_penalty(self, step: Step) -> None:
        self._passes = self._total()  # this is the last hook before the optimiser's step


def count(recipe: Recipe) -> Flops:
    """From a few updates on the plain path. A run that recovers from a collapse takes more."""
    assert recipe.data is not None
    assert recipe.batch_size is not None
    samples, updates = len(split(open_split(recipe.data, "train")[0], recipe)[0]), recipe.clean_interval
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", AT_CHANCE)
        path = Path(folder, "counts")
        short = {"epochs": 1, "train_size": updates * recipe.batch_size * recipe.accumulate, "validation_size": 0}
        short |= {"shortcuts": False, "amp": False, "compile": False, "on_collapse": "ignore", "awp_warmup": 0}
        counting = {"plugins": [*recipe.plugins, f"{__name__}:Counting"], "counts": str(path)}
        train(Recipe.parse(recipe.model_dump() | short | counting), Path(folder, "run"), device="cpu", progress=False)
        lines = [map(int, line.split()) for line in path.read_text().splitlines()]
    share = recipe.epochs * samples / (len(lines) * recipe.batch_size * recipe.accumulate)
    return Flops(*(share * sum(column) for column in zip(*lines, strict=True)))
