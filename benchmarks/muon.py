"""What Muon adds to the time of the quick recipe, against SGD. The two take turns, on whole runs through ``train``.

To see a CPU without bfloat16 on one that has it, set ONEDNN_MAX_CPU_ISA=AVX2.
"""

import tempfile
from pathlib import Path

import torch

from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train
from art_s2o.support import hardware
from benchmarks import common

ARMS = {"Muon": {}, "SGD": {"optimizer": "nesterov", "lr": 0.2, "weight_decay": 5e-4}}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train-size", type=int, default=10_240)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    short = {"data": options.data, "epochs": 1, "train_size": options.train_size, "validation_size": 0}
    times: dict[str, list[float]] = {arm: [] for arm in ARMS}
    for _ in range(options.rounds + 1):  # the first is for warming up
        for arm, changes in ARMS.items():
            with tempfile.TemporaryDirectory() as folder:
                run = train(load_recipe("quick", **short | changes), Path(folder), device="cpu", progress=False)
                times[arm].append(run.history()[0]["seconds"])
    row = {
        "bfloat16": hardware.describe(torch.device("cpu")).bfloat16,
        **{f"{arm}, seconds": common.spread(seconds[1:], 1) for arm, seconds in times.items()},
        "Muon over SGD": common.spread([a / b for a, b in zip(*times.values(), strict=True)][1:], 2),
    }
    common.publish(options.results / "muon.json", [row])


if __name__ == "__main__":
    main()
