"""Does S²O make a network more robust? The small CNN on CIFAR-10 with paired seeds, judged by accuracy alone.

Every figure is of the last epoch, under the fast suite, on training images that no run sees. Defaults were chosen on
other such images and other seeds, which --screen uses.

At the paper's size, on a GPU:  --settings paper --device cuda
"""

import math
import statistics
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats

from art_s2o import evaluate, load_model
from art_s2o.data.sources import open_split
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train
from art_s2o.s2o.regularizer import DEFAULT_VARIANT, LAPLACE_ALPHA
from art_s2o.support import store
from benchmarks import common

HELD_OUT = 5000
_SMALL = str(common.HERE / "study.yaml")
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "short": ("cpu", {"epochs": 2, "eps_warmup": 0.5, "alpha": None}),
    "overfits": (_SMALL, {}),
    "TRADES": (_SMALL, {"method": "trades"}),
    "paper": ("paper-at", {"form": "laplace"}),
}
CONTROL = "no S²O"
ARMS: dict[str, dict[str, Any]] = {
    CONTROL: {"alpha": 0},  # laplace's clean pass leaves BatchNorm's statistics alone, so this is its exact control
    "laplace": {},
    "soft-label": {"form": "soft-label"},
    "label smoothing": {"alpha": 0, "label_smoothing": 0.1},
    "AWP": {"alpha": 0, "awp": True},
    "10x weight decay": {"alpha": 0, "weight_decay": 5e-3},
    "10x weight decay and laplace": {"weight_decay": 5e-3},
}


class Study:
    def __init__(self, options: Namespace) -> None:
        self.device, self.work = options.device, options.work / "study"
        samples = open_split(options.data, "train")[0]
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(2))
        screening, reporting, rest = order.tensor_split([HELD_OUT * 3 // 5, HELD_OUT * 8 // 5])
        self.held_out = samples.subset(screening if options.screen else reporting)
        if not (path := self.work / "data/train.npz").exists():
            with store.atomic(path) as file:
                np.savez(file, **dict(zip("xy", map(np.asarray, samples.take(rest)), strict=True)))

    def figures(self, setting: str, **changes: Any) -> dict[str, float]:
        """Train one run and score it, unless that is done."""
        name, fields = SETTINGS[setting]
        recipe = load_recipe(name, **fields | changes, data=str(self.work / "data"), validation_size=0)
        defaults = (LAPLACE_ALPHA, DEFAULT_VARIANT) if recipe.alpha is None else None
        folder = self.work / common.key(recipe, defaults, self.held_out.fingerprint())
        if not (path := folder / "figures.json").exists():
            run = train(recipe, folder, device=self.device, progress=False)
            options = run.threat.arguments | {"device": self.device, "keep_adversarial": False, "progress": False}
            report = evaluate(load_model(folder, "last"), self.held_out, **options)
            store.write_json(path, {"clean": 100 * report.clean_accuracy, "fast": 100 * report.robust_accuracy})
            print(setting, changes, store.read_json(path), [round(r["accuracy"], 2) for r in run.history()], flush=True)
        return store.read_json(path)

    def row(self, setting: str, arm: str, seeds: Sequence[int]) -> dict[str, object]:
        """The arm's mean, and its paired difference from the control, with 95% intervals."""
        pairs = [[self.figures(setting, seed=seed, **ARMS[name]) for name in (CONTROL, arm)] for seed in seeds]
        row: dict[str, object] = {"setting": setting, "arm": arm, "seeds": len(seeds)}
        for key in ("clean", "fast"):
            row[key] = interval([own[key] for _, own in pairs])
            row[f"gain in {key}"] = interval([own[key] - other[key] for other, own in pairs]) * (arm != CONTROL)
        return row


def interval(values: Sequence[float]) -> str:
    """The mean, and the half-width of Student's 95% interval."""
    mean, count = statistics.mean(values), len(values)
    half = stats.t.ppf(0.975, count - 1) * statistics.stdev(values) / math.sqrt(count) if count > 1 else math.nan
    digits = 2 if max(map(abs, values)) < 5 else 1
    return f"{mean:.{digits}f} ± {half:.{digits}f}"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["short", "overfits", "TRADES"])
    parser.add_argument("--rivals", nargs="*", choices=ARMS, default=[], help="more arms, where the run overfits")
    parser.add_argument("--screen", action="store_true", help="score on the images that defaults are chosen on")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    study, rows = Study(options), []
    for setting in options.settings:
        arms = [CONTROL, "laplace", *(options.rivals if setting in ("overfits", "paper") else ())]
        rows += [study.row(setting, arm, options.seeds) for arm in arms]
    common.publish(options.results / "study.json", rows, options.device)


if __name__ == "__main__":
    main()
