"""What the further threats give: fast beside AutoAttack at L1, training on a union, and the cost of radii and masks.

With --published, a folder as for fast_suite, mnist_mmr_univ is evaluated at L1 5 too.
"""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from art_s2o import evaluate, load_model
from art_s2o.data.arrays import as_inputs
from art_s2o.data.batches import Shard
from art_s2o.data.sources import open_split
from art_s2o.models import create_model
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train
from art_s2o.threat import ThreatModel
from art_s2o.training import Loop
from art_s2o.training.settings import Training
from benchmarks import common
from benchmarks.fast_suite import Case, compared, published_cases, timed

UNION = {"Linf": "8/255", "L1": 12}
TRAINED = {"Linf": {}, "union": {"eps": UNION}, "L2": {"norm": "L2", "eps": 0.5}}
COST_ROUNDS = 30


def step_costs() -> Iterator[dict[str, object]]:
    """Updates of the small CNN with PGD-2 on 128 images, the threats in turn."""
    x, y, mask = torch.rand(128, 3, 32, 32), torch.randint(10, (128,)), torch.rand(32, 32) < 0.5
    for norm, eps in (("Linf", 8 / 255), ("L2", 0.5), ("L1", 12)):
        threats = {"plain": ThreatModel(eps, norm), "radii": ThreatModel(eps * x[0], norm)}
        updates = {}
        for name, threat in (threats | {"mask": ThreatModel(eps, norm, mask=mask)}).items():
            model = create_model("small_cnn")
            loop = Loop(model, torch.optim.SGD(model.parameters(), 0.01), threat, Training(max_iter=2, alpha=0), 10)
            loop.update.prepare(x, y, len(x))
            updates[name] = partial(loop.update, [Shard(x, y, len(x))], 1)
        rounds = [{name: timed(update)[1] for name, update in updates.items()} for _ in range(COST_ROUNDS)]
        ratios = {
            f"{name} over plain": statistics.median(r[name] / r["plain"] for r in rounds) for name in ("radii", "mask")
        }
        yield {"norm": norm, "plain ms": round(1e3 * statistics.median(r["plain"] for r in rounds))} | common.rounded(
            ratios, 2
        )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--published", type=Path)
    parser.add_argument("--samples", type=int, default=200, help="beside AutoAttack; five times as many for the union")
    parser.add_argument("--parts", nargs="+", choices=("union", "l1", "cost"), default=["union", "l1", "cost"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work, test, models = options.work / "threats", open_split(options.data, "test")[0], {}
    for name, changes in TRAINED.items():
        recipe = load_recipe("cpu", data=options.data, alpha=0, validation_size=0, epochs=3, eps_warmup=1, **changes)
        models[name] = load_model(train(recipe, work / name, device="cpu", progress=False).folder).requires_grad_(False)
    if "union" in options.parts:
        rows = []
        for name in ("Linf", "union"):
            report = evaluate(models[name], test.first(5 * options.samples), eps=UNION)
            figures = {"clean": report.clean_accuracy, **(report.by_threat or {}), "union": report.robust_accuracy}
            rows.append({"trained on": name} | {key: round(100 * value, 1) for key, value in figures.items()})
        common.publish(options.results / "threats_union.json", rows)
    if "l1" in options.parts:
        images, y = test.take(torch.arange(options.samples))
        threat = ThreatModel(12, "L1")
        cases = [Case(name, models[name], as_inputs(images, threat), y, threat) for name in ("union", "L2")]
        if options.published:
            case, more = published_cases(options.published, ["mnist_mmr_univ", "mnist_pgd"])  # which has more digits
            x, y = more.x[: options.samples], more.y[: options.samples]
            cases.append(Case(case.name, case.model, x, y, ThreatModel(5, "L1")))
        common.publish(options.results / "threats_l1.json", [compared(case, "fast", work) for case in cases])
    if "cost" in options.parts:
        common.publish(options.results / "threats_cost.json", list(step_costs()))


if __name__ == "__main__":
    main()
