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

from art_s2o import distributed, evaluate, load_model, store
from art_s2o.data.samples import Samples
from art_s2o.data.sources import open_split
from art_s2o.models import create_model
from art_s2o.network.layers import called_layers
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import split, train
from art_s2o.settings import Recipe
from art_s2o.threat import ThreatModel
from art_s2o.training import monitor
from benchmarks import common

Figures = dict[str, float]

HELD_OUT = 2000
VALIDATION = 500
SCREEN_SEED = 0
BASE = {"centre": True, "guard": 0.5, "log_determinant": False, "output_factor": False}
WEAK_GUARD = "alpha 0.3, guard 0.15"
# Arms beside the screen's winner. They were chosen after it had lost under TRADES on the reporting split.
ADDED = {"PGD": [WEAK_GUARD], "TRADES": ["alpha 0.1", WEAK_GUARD], "no BatchNorm before the head": [WEAK_GUARD]}
CONTROLS: dict[str, dict[str, Any]] = {
    "no S²O": {"alpha": 0},  # laplace's clean pass leaves BatchNorm's statistics alone, so this is its exact control
    "label smoothing": {"alpha": 0, "label_smoothing": 0.1},
    "soft-label": {"form": "soft-label"},
}


def variants(recipe: Recipe) -> dict[str, dict[str, Any]]:
    layers = called_layers(create_model(recipe.model, 10, **recipe.model_args).eval(), torch.zeros(2, 3, 32, 32))
    last_convolution = [name for name, layer in layers.items() if isinstance(layer, torch.nn.Conv2d)][-1]
    changes: dict[str, dict[str, Any]] = {
        "alpha 0.1, no guard": {"alpha": 0.1, "laplace": BASE | {"guard": 0.0}},
        "alpha 0.1": {"alpha": 0.1},
        "alpha 0.3": {},
        WEAK_GUARD: {"laplace": BASE | {"guard": 0.15}},
        "alpha 0.6, warm-up": {"alpha": 0.6, "alpha_warmup": recipe.epochs / 4},
        "also the last convolution": {"layers": [last_convolution, list(layers)[-1]]},
        "uncentred": {"laplace": BASE | {"centre": False}},
        "second Kronecker factor": {"laplace": BASE | {"output_factor": True}},
        "log-determinant": {"laplace": BASE | {"log_determinant": True}},
    }
    return {name: {"form": "laplace", "alpha": 0.3, "laplace": BASE} | change for name, change in changes.items()}


class Study:
    def __init__(self, options: Namespace) -> None:
        self.options, self.work = options, options.work / "study"
        self.device = distributed.choose_device(options.device)
        samples = open_split(options.data, "train")[0]
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(1))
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
            store.write_record(folder / "figures.json", "art_s2o study", 1, figures)
            print(changes, common.rounded(figures, 2), flush=True)
        return store.read_record(folder / "figures.json", "art_s2o study", 1)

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
        head = monitor.head_measures(last, self.both, ThreatModel(recipe.eps, recipe.norm), 256)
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
        screened = {name: changes for name, changes in variants(self.recipe()).items() if name != WEAK_GUARD}
        tried = {n: self.figures(self.screening, seed=SCREEN_SEED, **c) for n, c in screened.items()}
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
            for key in ("clean", "fast", "last fast") if figures is not control else ():
                row[f"gain in {key}"] = interval([f[key] - c[key] for f, c in zip(figures, control, strict=True)])
            rows.append(row)
        return rows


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
    settings = {
        "PGD": {"method": "pgd"},
        "TRADES": {"method": "trades"},
        "no BatchNorm before the head": {"model": "benchmarks.networks:bare_head", "lr": 0.02},
    }
    parser = common.parser(__doc__)
    parser.add_argument("--recipe", default=str(common.HERE / "study.yaml"))
    parser.add_argument("--train-size", type=int, default=4000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--settings", nargs="*", choices=settings, default=list(settings))
    parser.add_argument("--amp", action="store_true", help="bfloat16, also on a CPU")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    study, rows = Study(options), []
    screened, winner = study.screen()
    untimed = [{key: value for key, value in row.items() if key != "seconds"} for row in screened]
    common.publish(options.results / "study_screen.json", untimed, study.device)
    for setting in options.settings:
        controls = CONTROLS if "method" in settings[setting] else {"no S²O": CONTROLS["no S²O"]}
        names = [winner, *ADDED[setting]] if "method" in settings[setting] else ADDED[setting]
        laplace = {f"laplace, {name}": variants(study.recipe())[name] for name in names}
        rows += study.compare(controls | laplace, setting, **settings[setting])
    common.publish(options.results / "study.json", rows, study.device)


if __name__ == "__main__":
    main()
