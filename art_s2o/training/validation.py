"""Robust validation between epochs, and the callbacks that act on it: best weights and patience."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from art_s2o.data.arrays import as_inputs, hard
from art_s2o.data.samples import Samples
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.fast import search_all
from art_s2o.evaluation.margin_search import brief
from art_s2o.evaluation.subject import examined
from art_s2o.network import device_of, frozen
from art_s2o.network.layers import called_layers
from art_s2o.s2o.measures import input_factors, measure
from art_s2o.support import hardware
from art_s2o.support.group import ALONE, Group
from art_s2o.support.randomness import seeded
from art_s2o.threat import ThreatModel
from art_s2o.training.loop import Callback, Epoch, Loop
from art_s2o.training.settings import ValidationSettings

ROBUST, CLEAN = "validation_robust_accuracy", "validation_clean_accuracy"
_BLOCK = 500
_MEASURED_SAMPLES = 4096
_MEASURED_WIDTH = 2048


def accuracies(
    model: nn.Module, samples: Samples, threat: ThreatModel, steps: int, batch_size: int, group: Group = ALONE
) -> tuple[float, float]:
    """Clean accuracy, and robust accuracy under ``fast``'s search with the passes of about two runs of ``steps``.

    The starts are the same at every call, so that epochs differ by their weights alone.
    """
    ladder, counts = brief(max(1, steps // 2), 2, 3 * steps + 10), torch.zeros(2, device=device_of(model))

    def count(x: Tensor, y: Tensor, size: int) -> Tensor:
        """Float32 may not fit where training in bfloat16, or on smaller batches, did."""
        try:
            arenas = [Arena(subject, x, y, member, size, 0) for member in threat.for_any(x).members]
            for before, arena in zip([arenas[0], *arenas], arenas, strict=False):
                arena.robust &= before.robust
                search_all(arena, ladder)
            return torch.stack([arenas[0].correct.sum(), arenas[-1].robust.sum()])
        except (RuntimeError, MemoryError) as error:
            if not hardware.out_of_memory(error) or size == 1:
                raise
        return count(x, y, size // 2)

    with examined(model, None) as subject:
        for index, (x, target) in enumerate(samples.blocks(_BLOCK)):
            if index % group.size == group.rank:
                with seeded(index):
                    subject.meet(x := as_inputs(x, threat, subject.device))
                    counts += count(x, hard(target).to(subject.device), batch_size)
    group.add_up([counts])
    clean, robust = counts.tolist()
    return clean / len(samples), robust / len(samples)


def head_measures(model: nn.Module, samples: Samples, threat: ThreatModel, batch_size: int) -> dict[str, float]:
    """The head's correlation, effective rank and dead units on clean samples; nothing for a very wide head."""
    batches = [as_inputs(x, threat, device_of(model)) for x, _ in samples.first(_MEASURED_SAMPLES).blocks(batch_size)]
    with frozen(model), seeded(0):
        head = dict(list(called_layers(model, batches[0]).items())[-1:])
        if not head or any(layer.weight[0].numel() > _MEASURED_WIDTH for layer in head.values()):
            return {}
        (factor,) = input_factors(model, head, batches).values()
    return measure(factor)._asdict() if factor.isfinite().all() else {}


def merit(record: Epoch) -> tuple[float, float]:
    """What the best of the validated epochs has most of."""
    return record[ROBUST], record[CLEAN]


def _validate(loop: Loop, settings: ValidationSettings, samples: Samples, record: Epoch) -> None:
    progress = loop.progress
    if progress.stopped or record["epoch"] == loop.last_epoch or record["epoch"] % settings.validation_interval == 0:
        attack = loop.threat, settings.validation_steps, progress.batch_size, loop.group
        record[CLEAN], record[ROBUST] = accuracies(loop.result, samples, *attack)
        record["train_robust_accuracy"] = accuracies(loop.result, progress.first_samples(), *attack)[1]
        record |= head_measures(loop.result, samples, loop.threat, len(progress.probe[0][1]))


def _keep_best(loop: Loop, record: Epoch) -> None:
    if ROBUST in record and (loop.progress.best is None or merit(record) > merit(loop.progress.best)):
        loop.progress.best, loop.progress.best_weights = record, copy.deepcopy(dict(loop.result.state_dict()))


def _lose_patience(loop: Loop, epochs: int, record: Epoch) -> None:
    if epochs and ROBUST in record and (best := loop.progress.best) and record["epoch"] - best["epoch"] >= epochs:
        loop.stop(f"no better robust accuracy since epoch {best['epoch']}")


def validating(loop: Loop, settings: ValidationSettings, samples: Samples | None) -> list[Callback]:
    """The monitors that validate on ``samples``, keep the best weights and run out of patience."""
    if samples is None or settings.validation_size == 0:
        if settings.patience:
            raise ValueError("patience needs validation data to stop on")
        return []
    samples = samples.spaced(settings.validation_size).resident(loop.update.device)
    samples.check(loop.threat)
    wait = (settings.patience or 0) * settings.validation_interval
    return [partial(_validate, loop, settings, samples), partial(_keep_best, loop), partial(_lose_patience, loop, wait)]
