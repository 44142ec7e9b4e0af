"""The two ways in which training fails quietly: accuracy that stays at chance, and catastrophic overfitting."""

import copy
import warnings
from functools import partial

import torch
from torch import Tensor

from art_s2o.data.arrays import as_inputs
from art_s2o.data.samples import Samples
from art_s2o.network import Prepared, autocast, frozen
from art_s2o.support.randomness import seeded
from art_s2o.training import validation
from art_s2o.training.loop import Callback, Epoch, Loop
from art_s2o.training.settings import Settings, ValidationSettings

AT_CHANCE = "accuracy is still at chance"
_FEWEST_PROBED, _PROBE = 64, "probe_robust_accuracy"


def at_chance(accuracy: float, labels: Tensor) -> bool:
    """No better than always answering the commonest class."""
    commonest = float(labels.bincount().max()) / len(labels)
    return commonest < 1 and accuracy <= commonest + 0.02 * (1 - commonest)


def has_collapsed(robust_accuracy: float, peak: float) -> bool:
    """Catastrophic overfitting: accuracy under PGD fell by over 20 points, or by over 10 points and two thirds."""
    return peak - robust_accuracy > min(0.2, max(0.1, 2 * peak / 3))


def _warn_of_chance(loop: Loop, record: Epoch) -> None:
    """It reports no figure, so it may run in bfloat16, and on fewer samples after a very short epoch."""
    if record["epoch"] not in (5, loop.last_epoch):
        return
    probe = loop.progress.first_samples().first(max(_FEWEST_PROBED, int(loop.progress.sums[-1]) // 4))
    rough = not any(learner.adversary.precision.update_off for learner in loop.update.learners)
    inputs = as_inputs(probe.take(torch.arange(len(probe)))[0], loop.threat, loop.update.device)
    with frozen(loop.model), seeded(0), autocast(loop.update.device, rough):
        model = Prepared(loop.model, inputs, fold=False)
        answers = torch.cat([model(x).argmax(1) for x in inputs.split(loop.progress.batch_size)])
    if at_chance(clean := float((answers.cpu() == probe.y).float().mean()), probe.y):
        warnings.warn(
            f"{AT_CHANCE} after epoch {record['epoch']} ({clean:.0%} on clean training samples). "
            f"Check the units of eps ({loop.threat}), or try eps_warmup, another learning rate or more epochs",
            stacklevel=2,
        )


def _stop_on_collapse(loop: Loop, record: Epoch) -> None:
    progress, probe = loop.progress, loop.progress.first_samples()
    clean, robust = validation.accuracies(loop.model, probe, loop.threat, 5, progress.batch_size, loop.group)
    record[_PROBE] = robust
    # A model that gives one answer to everything is "robust" on that class: no peak to fall from.
    if (progress.peak is None or robust >= progress.peak[_PROBE]) and not at_chance(clean, probe.y):
        progress.peak, progress.peak_weights = record, copy.deepcopy(dict(loop.result.state_dict()))
    elif progress.peak and progress.peak_weights and has_collapsed(robust, progress.peak[_PROBE]):
        loop.stop(
            f"catastrophic overfitting in epoch {record['epoch']}: accuracy under PGD fell from "
            f"{progress.peak[_PROBE]:.0%} to {robust:.0%}. The weights of epoch "
            f"{progress.peak['epoch']} are kept; use more attack steps to train further"
        )
        for model in (loop.model, loop.result):
            model.load_state_dict(progress.peak_weights)
        warnings.warn(str(progress.stopped), stacklevel=2)


def monitors(loop: Loop, settings: Settings, held_out: Samples | None) -> list[Callback]:
    """Those that every fit has."""
    collapse = [partial(_stop_on_collapse, loop)] if loop.context.objective.one_step else []
    validating = validation.validating(loop, settings.part(ValidationSettings), held_out)
    return [partial(_warn_of_chance, loop), *collapse, *validating]
