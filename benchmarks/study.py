"""Does S²O make a network more robust? A paired study on CIFAR-10, in a setting that overfits robustly.

Two splits are held out of the training images. Variants of laplace are screened on the first, with one seed. The arms
are then trained on other seeds and reported on the second. Each run chooses its best epoch on a third, its own.

At the paper's size, on a GPU:  --recipe paper-at --train-size 45000 --device cuda
"""

import math
import statistics
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

from art_s2o import evaluate, load_model
from art_s2o.data.samples import Samples
from art_s2o.data.sources import open_split
from art_s2o.models import create_model
from art_s2o.network.layers import called_layers
from art_s2o.recipes import load_recipe
from art_s2o.recipes.settings import Recipe
from art_s2o.runs.splits import split
from art_s2o.runs.train import train
from art_s2o.s2o.laplace import Variant
from art_s2o.s2o.regularizer import LAPLACE_ALPHA
from art_s2o.support import hardware, store
from art_s2o.threat import ThreatModel
from art_s2o.training import validation
from benchmarks import common

Figures = dict[str, float]

HELD_OUT = 2000
VALIDATION = 1000
SCREEN_SEED = 0
DEFAULT = "the default"
SETTINGS: dict[str, dict[str, Any]] = {
    "PGD": {"method": "pgd"},
    "TRADES": {"method": "trades"},
    "bare head": {"model": "benchmarks.networks:bare_head", "lr": 0.02},
    "no BatchNorm": {"model_args": {"batch_norm": False}, "lr": 0.02, "mean": [0.5] * 3, "std": [0.25] * 3},
}
CONTROLS: dict[str, dict[str, Any]] = {
    "no S²O": {"alpha": 0},  # laplace's clean pass leaves BatchNorm's statistics alone, so this is its exact control
    "label smoothing": {"alpha": 0, "label_smoothing": 0.1},
    "soft-label": {"form": "soft-label"},
}


def variants(recipe: Recipe) -> dict[str, dict[str, Any]]:
    layers = called_layers(create_model(recipe.model, 10, **recipe.model_args).eval(), torch.zeros(2, 3, 32, 32))
    last_convolution = [name for name, layer in layers.items() if isinstance(layer, torch.nn.Conv2d)][-1]
    base = vars(Variant())  # spelt out, so that runs made under other defaults are not taken for these
    changes: dict[str, dict[str, Any]] = {
        DEFAULT: {},
        "half the alpha": {"alpha": LAPLACE_ALPHA / 2},
        "twice the alpha, warm-up": {"alpha": 2 * LAPLACE_ALPHA, "alpha_warmup": recipe.epochs / 4},
        "no guard": {"laplace": base | {"guard": 0.0}},
        "guard 0.5": {"laplace": base | {"guard": 0.5}},
        "damping 0.01": {"laplace": base | {"damping": 0.01}},
        "a full clean pass": {"clean_share": 1, "clean_interval": 1},
        "also the last convolution": {"layers": [last_convolution, list(layers)[-1]]},
        "uncentred": {"laplace": base | {"centre": False}},
        "second Kronecker factor": {"laplace": base | {"output_factor": True}},
        "log-determinant": {"laplace": base | {"log_determinant": True}},
    }
    return {name: {"form": "laplace", "alpha": LAPLACE_ALPHA, "laplace": base} | c for name, c in changes.items()}


class Study:
    def __init__(self, options: Namespace) -> None:
        self.options, self.work = options, options.work / "study"
        self.device = hardware.choose_device(options.device)
        samples = open_split(options.data, "train")[0]
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(2))
        self.screening, self.reporting = samples.subset(order[:HELD_OUT]), samples.subset(order[HELD_OUT:][:HELD_OUT])
        self.both = samples.subset(order[: 2 * HELD_OUT])  # fewer samples inflate the correlation; it reads no labels
        self.data = self.work / f"data-{options.train_size}"
        if not (self.data / "train.npz").exists():
            x, y = samples.take(order[2 * HELD_OUT :][: options.train_size + VALIDATION])
            with store.atomic(self.data / "train.npz") as file:
                np.savez(file, x=x.numpy(), y=y.numpy())

    def recipe(self, **changes: Any) -> Recipe:
        fields = {"data": str(self.data.resolve()), "validation_size": VALIDATION, "amp": self.options.amp or None}
        return load_recipe(self.options.recipe, **fields | changes)

    def figures(self, held_out: Samples, **changes: Any) -> Figures:
        """Train one run and score it, unless that is done."""
        recipe = self.recipe(**changes)
        folder = self.work / common.key(recipe, self.options.train_size, held_out.fingerprint())
        if not (folder / "figures.json").exists():
            resumed, start = folder.exists(), time.process_time()  # CPU seconds ignore a busy neighbouring core
            run = train(recipe, folder, device=self.device, progress=False)
            seconds = sum(record["seconds"] for record in run.history()) if resumed else time.process_time() - start
            figures = self._score(folder, recipe, held_out) | {"seconds": seconds}
            store.write_json(folder / "figures.json", figures)
            print(changes, common.rounded(figures, 2), flush=True)
        return store.read_json(folder / "figures.json")

    def _score(self, folder: Path, recipe: Recipe, held_out: Samples) -> Figures:
        best, last = (load_model(folder, which).to(self.device) for which in ("best", "last"))
        trained_on = split(open_split(str(self.data), "train")[0], recipe)[0].first(HELD_OUT // 2)
        assert recipe.eps is not None
        threat = {"eps": recipe.eps, "norm": recipe.norm, "keep_adversarial": False, "progress": False}
        fast, fast_last = (evaluate(model, held_out, **threat) for model in (best, last))
        pgd, pgd_last, pgd_train = (
            evaluate(model, samples, attacks="pgd-20", **threat).robust_accuracy
            for model, samples in ((best, held_out), (last, held_out), (last, trained_on))
        )
        accuracies = {
            "clean": fast.clean_accuracy,
            "PGD-20": pgd,
            "fast": fast.robust_accuracy,
            "last clean": fast_last.clean_accuracy,
            "last PGD-20": pgd_last,
            "last fast": fast_last.robust_accuracy,
            "robust gap": pgd_train - pgd_last,
        }
        head = validation.head_measures(last, self.both, ThreatModel(recipe.eps, recipe.norm), 256)
        width = next(
            reversed(called_layers(best, torch.zeros(2, 3, 32, 32, device=self.device)).values())
        ).weight.shape[1]
        return {name: 100 * value for name, value in accuracies.items()} | {
            "correlation": head["correlation"],
            "effective rank": head["effective_rank"],
            "live units": width - head["dead_units"],
        }

    def screen(self) -> tuple[list[dict[str, Any]], str]:
        """The winner is the most robust variant among those that decorrelate without a collapse, if any do."""
        control = self.figures(self.screening, seed=SCREEN_SEED, **CONTROLS["no S²O"])
        tried = {n: self.figures(self.screening, seed=SCREEN_SEED, **c) for n, c in variants(self.recipe()).items()}
        winner = max(tried, key=lambda n: (is_sound(tried[n], control), tried[n]["fast"] + tried[n]["last fast"]))
        rows = [{"variant": "no S²O"} | common.rounded(control, 2)]
        rows += [{"variant": n} | common.rounded(f, 2) | {"sound": is_sound(f, control)} for n, f in tried.items()]
        return rows, winner

    def compare(self, arms: Mapping[str, Mapping[str, Any]], setting: str, **shared: Any) -> list[dict[str, Any]]:
        """Each arm's mean over the seeds, and its paired difference from the first arm, with 95% intervals."""
        runs = {
            arm: [self.figures(self.reporting, seed=seed, **shared, **changes) for seed in self.options.seeds]
            for arm, changes in arms.items()
        }
        control, rows = next(iter(runs.values())), []
        for arm, figures in runs.items():
            row = {"setting": setting, "arm": arm} | {key: interval([f[key] for f in figures]) for key in figures[0]}
            for key in ("clean", "fast", "last clean", "last fast") if figures is not control else ():
                row[f"gain in {key}"] = interval([f[key] - c[key] for f, c in zip(figures, control, strict=True)])
            rows.append(row)
        return rows


def arms(setting: str, winner: str, recipe: Recipe) -> dict[str, dict[str, Any]]:
    """Each method gets every arm. The other networks only check the default."""
    laplace = {name: {f"laplace, {name}": changes} for name, changes in variants(recipe).items()}
    if "method" in SETTINGS[setting]:
        return CONTROLS | laplace[DEFAULT] | laplace[winner]
    return {"no S²O": CONTROLS["no S²O"]} | laplace[DEFAULT]


def is_sound(figures: Figures, control: Figures) -> bool:
    return (
        figures["correlation"] <= 0.8 * control["correlation"]
        and figures["live units"] >= 0.9 * control["live units"]
        and figures["effective rank"] >= 2 / 3 * control["effective rank"]
        and figures["last clean"] >= control["last clean"] - 1
    )


def interval(values: Sequence[float]) -> str:
    """The mean, and the half-width of Student's 95% interval."""
    mean, count = statistics.mean(values), len(values)
    half = stats.t.ppf(0.975, count - 1) * statistics.stdev(values) / math.sqrt(count) if count > 1 else math.nan
    digits = 2 if max(map(abs, values)) < 2 else 1
    return f"{mean:.{digits}f} ± {half:.{digits}f}"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--recipe", default=str(common.HERE / "study.yaml"))
    parser.add_argument("--train-size", type=int, default=4000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--amp", action="store_true", help="bfloat16, also on a CPU")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    study, rows = Study(options), []
    screened, winner = study.screen()
    untimed = [{key: value for key, value in row.items() if key != "seconds"} for row in screened]
    common.publish(options.results / "study_screen.json", untimed, study.device)
    for setting in options.settings:
        rows += study.compare(arms(setting, winner, study.recipe()), setting, **SETTINGS[setting])
    common.publish(options.results / "study.json", rows, study.device)


if __name__ == "__main__":
    main()
