"""The fast suite beside the official AutoAttack, on CIFAR-10 models that this command trains or on published ones.

AutoAttack is pyautoattack called directly, on the model in eval mode with frozen weights. Its verdicts, passes and time
are kept in the work folder. Times are CPU seconds, so a busy neighbouring core does not count.

The folder of published models has a models.py, whose ZOO lists their names and whose load(name) gives the model, x, y,
the norm and eps. NAME.robust.npy is true where no known attack breaks the sample.
"""

import runpy
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from art_s2o import evaluate, load_model
from art_s2o.data.arrays import as_inputs
from art_s2o.data.sources import open_split
from art_s2o.evaluation.subject import Subject
from art_s2o.network import fingerprint
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train
from art_s2o.support import store
from art_s2o.threat import ThreatModel
from benchmarks import common
from benchmarks.networks import Rounding

T = TypeVar("T")

_SHORT = {"epochs": 3, "eps_warmup": 1}
_ONE_STEP = {"method": "fgsm", "on_collapse": "ignore", "eps_warmup": 0}
_ONE_STEP |= {"optimizer": "muon", "lr": 0.01, "ratio": 0.5, "epochs": 6, "train_size": 16000, "batch_size": 64}
MODELS: dict[str, dict[str, Any]] = {
    "pgd": {},
    "residual": {**_SHORT, "model": "benchmarks.networks:residual", "epochs": 2},
    "l2": {**_SHORT, "norm": "L2", "eps": 0.5},
    "masked": {},
    "trades": {**_SHORT, "method": "trades"},
    "avmixup": {**_SHORT, "method": "avmixup"},
    "one step": {
        "method": "fast",
        "eps": "16/255",
        "eps_step": "32/255",
        "eps_warmup": 0,
        "average": 0,
        "epochs": 6,
        "on_collapse": "ignore",
    },
    "collapsed": {**_ONE_STEP, "eps_factor": 4},
    "collapsed, lean": {**_ONE_STEP, "model": "lean_resnet", "model_args": {"width": 16}, "eps_factor": 4},
}
BATCH_SIZE = 250


class Case(NamedTuple):
    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    threat: ThreatModel
    known: Tensor | bool = True


def timed(function: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def own_cases(options: Namespace, work: Path) -> Iterator[Case]:
    images, y = open_split(options.data, "test")[0].take(torch.arange(options.samples))
    for name in options.models or MODELS:
        recipe = load_recipe("cpu", data=options.data, alpha=0, validation_size=0, **MODELS[name])
        run = train(recipe, work / ("pgd" if name == "masked" else name), device="cpu", progress=False)
        model = load_model(run.folder, "last")
        model = (Rounding(model) if name == "masked" else model).eval().requires_grad_(False)
        yield Case(name, model, as_inputs(images, run.threat), y, run.threat)


def published_cases(folder: Path, names: list[str] | None) -> Iterator[Case]:
    zoo = runpy.run_path(str(folder / "models.py"))
    for name in names or zoo["ZOO"]:
        model, x, y, norm, eps = zoo["load"](name)
        yield Case(name, model, x, y, ThreatModel(eps, norm), torch.from_numpy(np.load(folder / f"{name}.robust.npy")))


def official(case: Case, work: Path) -> store.State:
    name, model, x, y, threat, _ = case
    path = work / f"autoattack-{name}-{fingerprint(model)[:12]}-{len(x)}.pt"
    if not path.exists():
        counter = Subject(model, x.device, prepare=False)
        suite = AutoAttack(counter.counted(model), norm=threat.norm.name, eps=threat.eps, seed=0, device="cpu")
        (examples, _), seconds = timed(lambda: suite.run_standard_evaluation(x, y, batch_size=BATCH_SIZE))
        robust = (model(examples).argmax(1) == y) & (model(x).argmax(1) == y)
        store.write_state(
            path, {"robust": robust, "seconds": seconds, "passes": counter.forward_passes + counter.backward_passes}
        )
    return store.read_state(path)


def compared(case: Case, suite: str, work: Path) -> dict[str, object]:
    theirs, arguments = official(case, work), case.threat.arguments | {"attacks": suite, "batch_size": BATCH_SIZE}
    ours, seconds = timed(lambda: evaluate(case.model, case.x, case.y, **arguments, progress=False))
    known = theirs["robust"] & case.known
    row = {
        "model": case.name,
        "threat": str(case.threat),
        "samples": len(case.x),
        "AutoAttack leaves": int(theirs["robust"].sum()),
        f"{suite} leaves": int(ours.robust.sum()),
        "missed": int((ours.robust & ~known).sum()),
        "newly broken": int((known & ~ours.robust).sum()),
        "times fewer passes": round(theirs["passes"] / sum(ours.passes), 1),
        "AutoAttack s": round(theirs["seconds"], 1),
        f"{suite} s": round(seconds, 2),
        "times sooner": round(theirs["seconds"] / seconds, 1),
    }
    print(row, ours.warnings, flush=True)
    return row


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--published", type=Path, help="a folder of published models, in place of ours")
    parser.add_argument("--models", nargs="+", help=f"of ours: {', '.join(MODELS)}")
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--suite", choices=("fast", "standard"), default="fast", help="ours, to set beside AutoAttack")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work = options.work / "fast_suite"
    cases = published_cases(options.published, options.models) if options.published else own_cases(options, work)
    evaluate(nn.Linear(2, 2), torch.rand(1, 2), [0], eps=0.1)  # imports are no part of any model's time
    rows = [compared(case, options.suite, work) for case in cases]
    common.publish(options.results / f"{options.suite}_suite{'_published' * bool(options.published)}.json", rows)


if __name__ == "__main__":
    main()
