"""Ways to train a model with a ten-step attack. Each takes a task and gives a function that trains one epoch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from art_s2o import AdversarialTrainerS2O

EPS, STEP, STEPS = 8 / 255, 2 / 255, 10

Epoch = Callable[[], None]


@dataclass
class Task:
    model: nn.Module
    x: np.ndarray
    y: np.ndarray
    batch_size: int
    device: torch.device

    def fresh(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = copy.deepcopy(self.model).to(self.device)
        return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)

    def classifier(self) -> Any:
        from art.estimators.classification import PyTorchClassifier

        model, optimizer = self.fresh()
        place = "gpu" if self.device.type == "cuda" else "cpu"
        loss, shape = nn.CrossEntropyLoss(), self.x.shape[1:]
        return PyTorchClassifier(model, loss, shape, 10, optimizer, clip_values=(0, 1), device_type=place)


def ours(task: Task, **settings: Any) -> Epoch:
    trainer = AdversarialTrainerS2O(task.classifier(), eps=EPS, eps_step=STEP, max_iter=STEPS, seed=0, **settings)
    return partial(trainer.fit, task.x, task.y, batch_size=task.batch_size, nb_epochs=1, verbose=False)


def shortcuts_of(epoch: Epoch) -> str:
    """What one of ours says of itself."""
    return getattr(epoch.func.__self__, "shortcuts", "") if isinstance(epoch, partial) else ""


def art(task: Task, kind: str) -> Epoch:
    """ART's attack gets the whole batch at once, not its default of 32, and shows no progress bar."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences import trainer as trainers

    classifier, labels, size = task.classifier(), np.eye(10, dtype=np.float32)[task.y], task.batch_size
    attack = {"eps": EPS, "eps_step": STEP, "max_iter": STEPS, "num_random_init": 1, "batch_size": size}
    if kind == "madry":
        trainer = trainers.AdversarialTrainerMadryPGD(classifier, **attack)
        trainer.attack.set_params(batch_size=size)
    elif kind == "trades":
        pgd = ProjectedGradientDescent(classifier, **attack, verbose=False)
        trainer = trainers.AdversarialTrainerTRADESPyTorch(classifier, pgd, beta=6.0)
    else:
        pgd = ProjectedGradientDescent(classifier, **attack, verbose=False)
        trainer = trainers.AdversarialTrainerAWPPyTorch(classifier, task.classifier(), pgd, "TRADES", 0.005, 6.0, 0)
    return partial(trainer.fit, task.x, labels, batch_size=size, nb_epochs=1)


def torchattacks_loop(task: Task, tuned: bool = False) -> Epoch:
    """The data stay on the device. ``tuned`` adds bfloat16 autocast and channels-last."""
    import torchattacks

    model, optimizer = task.fresh()
    layout = torch.channels_last if tuned else torch.contiguous_format
    model.to(memory_format=layout)
    attack = torchattacks.PGD(model, EPS, STEP, STEPS)
    x, y = (torch.from_numpy(array).to(task.device) for array in (task.x, task.y))

    def step(x: Tensor, y: Tensor) -> None:
        with torch.autocast(task.device.type, torch.bfloat16, enabled=tuned):
            loss = functional.cross_entropy(model(attack(x.contiguous(memory_format=layout), y)), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def epoch() -> None:
        model.train()
        for batch in torch.randperm(len(x), device=task.device).split(task.batch_size):
            step(x[batch], y[batch])

    return epoch


CONTESTANTS: dict[str, Callable[[Task], Epoch]] = {
    "PGD + S²O": ours,
    "ART Madry": partial(art, kind="madry"),
    "PGD": partial(ours, alpha=0),
    "torchattacks loop": torchattacks_loop,
    "TRADES + S²O": partial(ours, method="trades"),
    "ART TRADES": partial(art, kind="trades"),
    "TRADES-AWP + S²O": partial(ours, method="trades", awp=True),
    "ART AWP": partial(art, kind="awp"),
    "PGD + S²O, float32": partial(ours, attack_amp=False),
    "hand-tuned loop": partial(torchattacks_loop, tuned=True),
}
