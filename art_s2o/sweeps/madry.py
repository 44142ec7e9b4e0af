"""Two experiments of Madry et al. (2018): what capacity does for robustness, and how alike PGD's maxima are."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from art_s2o.attacks.descent import default_step, descend
from art_s2o.attacks.losses import cross_entropy
from art_s2o.data.arrays import as_inputs, hard
from art_s2o.evaluation import evaluate, transfer
from art_s2o.evaluation.subject import examined
from art_s2o.recipes import load_recipe
from art_s2o.runs.targets import Target, run_target
from art_s2o.runs.train import train
from art_s2o.support import hardware
from art_s2o.support.randomness import seeded

METHODS = {"natural": "clean", "FGSM": "fgsm", "PGD": "pgd"}
STEPS = 40


class Study(NamedTuple):
    """The recipe with its ``changes``, the folder of the runs, and how many test samples to use."""

    recipe: str
    changes: Mapping[str, Any]
    out: Path
    samples: int
    device: str | None

    def model(self, training: str, width: int | None = None) -> Target:
        """Trained, unless that is done."""
        changes = {**self.changes, "method": METHODS[training]}
        if width is not None:
            changes["model_args"] = {**changes.get("model_args", {}), "width": width}
        folder = self.out / (training.lower() + ("" if width is None else f"-{width}"))
        train(load_recipe(self.recipe, **changes), folder, device=self.device)
        return run_target(folder, weights="last", samples=self.samples)


def capacity(study: Study, widths: Sequence[int]) -> Iterator[dict[str, Any]]:
    """For each width and training: accuracy clean, under each attack, and on each network's PGD examples."""
    place, pgd = hardware.choose_device(study.device), f"pgd-{STEPS}"
    for width in widths:
        targets = {training: study.model(training, width) for training in METHODS}
        samples, options = targets["PGD"].samples, targets["PGD"].threat.arguments
        options["device"] = place
        carried = transfer({name: target.model for name, target in targets.items()}, samples, attack=pgd, **options)
        for training, target in targets.items():
            report = evaluate(target.model, samples, attacks=["fgsm", "fast"], keep_adversarial=False, **options)
            with examined(target.model, place) as subject:
                answers = [subject.logits(as_inputs(x, target.threat, place)).argmax(1) for x, _ in samples.blocks(256)]
            yield {
                "width": width,
                "training": training,
                "clean": report.clean_accuracy,
                "FGSM": report.attack_accuracy["FGSM"],
                "PGD": carried.accuracy[training][training],
                "fast": report.robust_accuracy,
                **{f"from {source}": row[training] for source, row in carried.accuracy.items()},
                "one class": int(torch.cat(answers).bincount().max()) / len(samples),
            }


def final_losses(target: Target, restarts: int, device: str | None) -> np.ndarray:
    """The cross-entropy at which PGD ends, with a row for each sample and a column for each random start."""
    losses, sizes = [], [default_step(STEPS)] * STEPS
    with seeded(0), examined(target.model, hardware.choose_device(device)) as subject:
        for rows in torch.arange(len(target.samples)).repeat_interleave(restarts).split(256):
            x, y = target.samples.take(rows)
            subject.meet(x := as_inputs(x, target.threat, subject.device))
            ball, y = target.threat.around(x), hard(y).to(subject.device)
            last = descend(subject.quick, cross_entropy, y, ball, ball.sample(), sizes)
            losses.append(cross_entropy(subject.logits(last), y).cpu())
    return torch.cat(losses).reshape(-1, restarts).numpy()
