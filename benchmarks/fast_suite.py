"""The fast suite beside the official AutoAttack, on six CIFAR-10 models that this command trains.

AutoAttack is pyautoattack called directly, on the model in eval mode with frozen weights. Its verdicts and time are
kept in the work folder. Times are CPU seconds, so a busy neighbouring core does not count. The suite's constants were
chosen on the first four models; trades and avmixup are held out.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from art_s2o import evaluate, load_model
from art_s2o.data.arrays import as_inputs
from art_s2o.data.sources import open_split
from art_s2o.network import fingerprint
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train
from art_s2o.support import store
from art_s2o.threat import ThreatModel
from benchmarks import common
from benchmarks.networks import Rounding

T = TypeVar("T")

_SHORT = {"epochs": 3, "eps_warmup": 1}
MODELS: dict[str, dict[str, Any]] = {
    "pgd": {},
    "residual": {**_SHORT, "model": "benchmarks.networks:residual", "epochs": 2},
    "l2": {**_SHORT, "norm": "L2", "eps": 0.5},
    "masked": {},
    "trades": {**_SHORT, "method": "trades"},
    "avmixup": {**_SHORT, "method": "avmixup"},
}
BATCH_SIZE = 250


def timed(function: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def trained(name: str, data: str, work: Path) -> tuple[nn.Module, ThreatModel]:
    run = train(
        load_recipe("cpu", data=data, **common.MILD_S2O | MODELS[name]),
        work / ("pgd" if name == "masked" else name),
        device="cpu",
        progress=False,
    )
    model = load_model(run.folder, "last")
    return (Rounding(model) if name == "masked" else model).eval().requires_grad_(False), run.threat


def official(model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, work: Path) -> dict[str, Any]:
    path = work / f"autoattack-{fingerprint(model)[:12]}-{type(model).__name__}-{len(x)}.pt"
    if not path.exists():
        suite = AutoAttack(model, norm=threat.norm.name, eps=threat.eps, version="standard", seed=0)
        (examples, _), seconds = timed(lambda: suite.run_standard_evaluation(x, y, batch_size=BATCH_SIZE))
        store.write_state(
            path, {"robust": (model(examples).argmax(1) == y) & (model(x).argmax(1) == y), "seconds": seconds}
        )
    return store.read_state(path)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--suite", choices=("fast", "standard"), default="fast", help="ours, to set beside AutoAttack")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work, rows = options.work / "fast_suite", []
    images, y = open_split(options.data, "test")[0].take(torch.arange(options.samples))
    for name in options.models:
        model, threat = trained(name, options.data, work)
        x = as_inputs(images, threat)
        with FlopCounterMode(display=False) as flops:
            model(x[:1])
        theirs = official(model, x, y, threat, work)
        arguments = {"eps": threat.eps, "norm": threat.norm, "attacks": options.suite, "batch_size": BATCH_SIZE}
        ours, seconds = timed(lambda: evaluate(model, x, y, **arguments, progress=False))  # noqa: B023
        rows.append(
            {
                "model": name,
                "MFLOP": round(flops.get_total_flops() / 1e6, 1),
                "samples": len(x),
                "clean": int(ours.correct.sum()),
                "AutoAttack leaves": int(theirs["robust"].sum()),
                f"{options.suite} leaves": int(ours.robust.sum()),
                "only AutoAttack breaks": int((ours.robust & ~theirs["robust"]).sum()),
                "AutoAttack s": round(theirs["seconds"], 1),
                f"{options.suite} s": round(seconds, 1),
                "sooner": round(theirs["seconds"] / seconds, 1),
            }
        )
        print(rows[-1], ours.warnings, flush=True)
    common.publish(options.results / f"{options.suite}_suite.json", rows)


if __name__ == "__main__":
    main()
