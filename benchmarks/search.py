"""A small architecture search on CIFAR-10, then its winner and three random candidates trained from scratch.

Robust accuracy is the fast suite's, on the test set. The small CNN, trained alike, is there for scale.
"""

import random

import torch

from art_s2o import evaluate, load_model
from art_s2o.data.sources import open_split
from art_s2o.recipes import load_recipe, load_search
from art_s2o.runs.train import train
from art_s2o.search import search
from benchmarks import common

RETRAINING = {"epochs": 2, "eps_warmup": 1, "batch_size": 64, "lr": 0.1, "validation_size": 200} | common.MILD_S2O


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--recipe", default="search-cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work, test, rows = options.work / "search", open_split(options.data, "test")[0].first(1000), []
    result = search(load_search(options.recipe, data=options.data, **common.MILD_S2O), work / "search", device="cpu")
    print(result, flush=True)
    traits = result.correlations() | dict(list(result.edge_correlations().items())[:3])
    correlations = [{"trait": name, "r": value and round(value, 2)} for name, value in traits.items()]
    common.publish(options.results / "search_correlations.json", correlations)
    ranking = [candidate.model for candidate in result.ranked]
    others = random.Random(0).sample([c.model for c in result.candidates if c.model != ranking[0]], 3)
    for role, name in [("winner", ranking[0]), *(("random", name) for name in others), ("for scale", "small_cnn")]:
        run = train(
            load_recipe("cpu", data=options.data, model=name, **RETRAINING), work / name, device="cpu", progress=False
        )
        model = load_model(run.folder, "last")
        report = evaluate(model, test, eps=run.threat.eps, keep_adversarial=False, state=work / "verdicts")
        row = {"role": role, "model": name, "rank in the search": ranking.index(name) + 1 if name in ranking else "-"}
        row |= {"parameters": sum(parameter.numel() for parameter in model.parameters())}
        rows.append(
            row | common.rounded({"clean": 100 * report.clean_accuracy, "robust": 100 * report.robust_accuracy})
        )
        print(rows[-1], flush=True)
    common.publish(options.results / "search.json", rows)


if __name__ == "__main__":
    main()
