"""Whether bfloat16 costs robustness: the cpu recipe by default and in float32 alone, with the same seeds.

Robust accuracy is the fast suite's, of the last epoch, on training images that no run has seen. Times are CPU seconds.
"""

import statistics
from typing import Any

import torch

from art_s2o import evaluate, load_model
from art_s2o.data.sources import open_split
from art_s2o.recipes import load_recipe
from art_s2o.runs.folder import Run
from art_s2o.runs.splits import split
from benchmarks import common

HELD_OUT = 3000
ARMS: dict[str, dict[str, Any]] = {"default": {}, "float32": {"attack_amp": False}}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    samples, rows = open_split(options.data, "train")[0], list[dict[str, Any]]()
    for seed in options.seeds:
        row: dict[str, Any] = {"seed": seed}
        for arm, changes in ARMS.items():
            fields = {"validation_size": HELD_OUT, "validation_interval": 100, "validation_steps": 1} | changes
            recipe = load_recipe("cpu", data=options.data, seed=seed, **fields)
            folder, seconds = common.timed_run(recipe, options.work / "precision")
            model, held_out = load_model(folder, "last"), split(samples, recipe)[1]
            report = evaluate(model, held_out, eps="8/255", keep_adversarial=False)
            row |= {
                f"{arm}: clean": 100 * report.clean_accuracy,
                f"{arm}: robust": 100 * report.robust_accuracy,
                f"{arm}: seconds": seconds,
            }
            print(arm, seed, Run.open(folder).shortcuts, flush=True)
        rows.append(row)
    mean = {key: statistics.mean(row[key] for row in rows) for key in rows[0] if key != "seed"}
    common.publish(
        options.results / "precision.json", [*map(common.rounded, rows), {"seed": "mean"} | common.rounded(mean)]
    )


if __name__ == "__main__":
    main()
