"""How soon the quick recipe reaches the robustness of ten epochs of ART's PGD-10 trainer.

Both train on the same CIFAR-10 images, with random flips and a one-cycle schedule stepped at every batch; ART trains
the cpu recipe's small CNN, with its Nesterov momentum. ART's attack gets the whole batch at once. Robust accuracy is
the fast suite's, on the test set. Times are CPU seconds; ours include loading the data, validation and checkpoints,
and ART's do not.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.data_generators import DataGenerator
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_s2o import evaluate, load_model
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.sources import open_split
from art_s2o.models import create_model
from art_s2o.recipes import load_recipe
from art_s2o.recipes.settings import Recipe
from art_s2o.runs.optimization import create_optimizer, create_scheduler
from art_s2o.runs.splits import split
from art_s2o.support import store
from art_s2o.support.randomness import seeded
from art_s2o.threat import ThreatModel
from benchmarks import common, flops

ART_EPOCHS = 10
ARMS: dict[str, dict[str, Any]] = {
    "quick": {},
    "1 epoch": {"epochs": 1, "eps_warmup": 0.25},
    "2 epochs": {"epochs": 2, "eps_warmup": 0.5},
    "2 epochs, no shortcuts": {"epochs": 2, "eps_warmup": 0.5, "shortcuts": False},
}


class _Epoch(DataGenerator):
    """One epoch of our batches. ART steps a schedule once per epoch at best, so each draw steps it."""

    def __init__(self, batches: ShuffledBatches, recipe: Recipe, epoch: int, scheduler: Any) -> None:
        assert batches.length is not None
        super().__init__(batches.length * recipe.batch_size, recipe.batch_size)
        self._shards = enumerate(batches.epoch(recipe.seed, epoch, 0), epoch * batches.length)
        self._scheduler = scheduler

    def get_batch(self) -> tuple[np.ndarray, np.ndarray]:
        number, shard = next(self._shards)
        self._scheduler.step_update(number)
        return shard.x.contiguous().numpy(), np.eye(10, dtype=np.float32)[shard.target]


def art_run(data: str, seed: int, work: Path) -> tuple[nn.Module, float]:
    recipe = load_recipe("cpu", seed=seed)
    assert recipe.eps is not None
    samples = split(open_split(data, "train")[0], recipe)[0]
    batches = ShuffledBatches(samples, recipe.batch_size, ThreatModel(recipe.eps), torch.device("cpu"), flip=True)
    with seeded(seed):
        model = create_model(recipe.model)
    optimizer, path = create_optimizer(model, recipe), work / f"art-{seed}.pt"
    scheduler = create_scheduler(optimizer, recipe, ART_EPOCHS * (batches.length or 0))
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), samples.shape, 10, optimizer, clip_values=(0, 1), device_type="cpu"
    )
    madry = AdversarialTrainerMadryPGD(
        classifier, batch_size=recipe.batch_size, eps=recipe.eps, eps_step=recipe.eps / 4, max_iter=10
    )
    madry.attack.set_params(batch_size=recipe.batch_size)
    seconds: list[float] = []
    if path.exists():
        state = store.read_state(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        seconds = state["seconds"]
    for epoch in range(len(seconds), ART_EPOCHS):
        with seeded(seed, epoch):
            start = time.process_time()
            madry.trainer.fit_generator(_Epoch(batches, recipe, epoch, scheduler), nb_epochs=1)
            seconds.append(time.process_time() - start)
        store.write_state(path, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "seconds": seconds})
    return model, sum(seconds)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--arms", nargs="+", choices=("art", *ARMS), default=["art", *ARMS])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work, test, rows = options.work / "time_to_robustness", open_split(options.data, "test")[0], []
    held_out = split(open_split(options.data, "train")[0], load_recipe("quick"))[1]
    for seed in options.seeds:
        for arm in options.arms:
            if arm == "art":
                cost = {}
                name, (model, seconds) = "ART, 10 epochs of PGD-10", art_run(options.data, seed, work)
            else:
                recipe = load_recipe("quick", data=options.data, seed=seed, **common.FLOAT32_UPDATE | ARMS[arm])
                folder, seconds = common.timed_run(recipe, work)
                name, model, counted = arm, load_model(folder, "last"), flops.count(recipe)
                cost = common.rounded({"PFLOP": counted.passes / 1e15, "optimiser's": counted.optimizer / 1e15}, 4)
            report, second = (evaluate(model, part, eps="8/255", keep_adversarial=False) for part in (test, held_out))
            accuracies = {
                "clean": 100 * report.clean_accuracy,
                "robust": 100 * report.robust_accuracy,
                "robust, held-out training images": 100 * second.robust_accuracy,
            }
            rows.append({"training": name, "seed": seed, "seconds": round(seconds)} | cost | common.rounded(accuracies))
    common.publish(options.results / "time_to_robustness.json", rows)


if __name__ == "__main__":
    main()
