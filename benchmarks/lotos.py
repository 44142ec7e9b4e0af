"""Ensembles of small CNNs on CIFAR-10: plain, clipped, and clipped with LOTOS.

Black-box examples come from three plain models with other seeds. The penalty's cost is timed in the same process,
on clipped ensembles with and without it that take turns.
"""

import statistics
import time
from argparse import Namespace
from typing import Any

import torch
from torch import nn

from art_s2o import evaluate_ensemble, load_model
from art_s2o.data.batches import Shard
from art_s2o.data.sources import open_split
from art_s2o.models import create_model
from art_s2o.network import members_of
from art_s2o.recipes import load_recipe
from art_s2o.recipes.settings import Recipe
from art_s2o.runs.optimization import create_optimizer
from art_s2o.runs.train import train
from art_s2o.threat import ThreatModel
from art_s2o.training import Loop
from benchmarks import common

_UNTIED: dict[str, Any] = {"lotos": 0, "lotos_mal": 0.8}
ARMS: dict[str, dict[str, Any]] = {
    "plain": _UNTIED | {"spectral_limit": None},
    "clipped": _UNTIED,
    "clipped with LOTOS": {},
}
SOURCE_SEED = 100
COST_ROUNDS = 60


def recipe_for(options: Namespace, arm: str, **changes: Any) -> Recipe:
    fields = {"data": options.data, "members": options.members, "lotos_k": options.k if "LOTOS" in arm else 1}
    return load_recipe(options.recipe, **common.FLOAT32_UPDATE | fields | ARMS[arm] | changes)


def trained(recipe: Recipe, options: Namespace) -> nn.Module:
    run = train(recipe, options.work / "lotos" / common.key(recipe), device="cpu", progress=False)
    return load_model(run.folder, "last")


def extra_time(options: Namespace) -> float:
    """What the penalty adds to an update of a clipped ensemble, as a share of it."""
    updates, shard = [], Shard(torch.rand(128, 3, 32, 32), torch.randint(10, (128,)), 128)
    for arm in ("clipped", "clipped with LOTOS"):
        recipe = recipe_for(options, arm)
        model = create_model(recipe.model, members=recipe.members, **recipe.model_args)
        updates.append(Loop(model, create_optimizer(model, recipe), ThreatModel(0.04), recipe, 10).update)
        updates[-1].prepare(shard.x, shard.target, len(shard.x))
    seconds = [0.0, 0.0]
    for _ in range(COST_ROUNDS):
        for index, update in enumerate(updates):
            start = time.process_time()
            update([shard], 1)
            seconds[index] += time.process_time() - start
    return seconds[1] / seconds[0] - 1


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--recipe", default="lotos")
    parser.add_argument("--members", type=int, default=3)
    parser.add_argument("--k", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    test, rows = open_split(options.data, "test")[0].first(options.samples), list[dict[str, Any]]()
    outside = members_of(trained(recipe_for(options, "plain", seed=SOURCE_SEED, members=3), options))
    sources = {f"source {number}": source for number, source in enumerate(outside, 1)}
    for seed in options.seeds:
        for arm in reversed(ARMS):
            recipe = recipe_for(options, arm, seed=seed)
            report = evaluate_ensemble(trained(recipe, options), test, sources=sources, eps=recipe.eps)
            members, black_box = report.between_members, report.black_box
            assert members is not None
            assert black_box is not None
            shares = {
                "transfer rate": members.mean_rate or 0.0,
                "member accuracy": statistics.mean(members.clean_accuracy.values()),
                "ensemble accuracy": report.clean_accuracy,
                "black-box": black_box.mean_accuracy or 0.0,
                "white-box": report.robust_accuracy,
            }
            rows.append({"ensemble": arm, "seed": seed} | common.rounded({k: 100 * v for k, v in shares.items()}))
            print(rows[-1], flush=True)
    common.publish(options.results / "lotos.json", sorted(rows, key=lambda row: list(ARMS).index(row["ensemble"])))
    cost = {"members": options.members, "k": options.k, "extra time": f"{extra_time(options):.1%}"}
    common.publish(options.results / "lotos_cost.json", [cost])


if __name__ == "__main__":
    main()
