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
_FEWEST_PROBED, _MOST_SPLITS, _UPDATES_TO_SETTLE, _PROBE = 64, 8, 50, "probe_robust_accuracy"


def at_chance(accuracy: float, labels: Tensor) -> bool:
    """No better than always answering the commonest class."""
    commonest = float(labels.bincount().max()) / len(labels)
    return commonest < 1 and accuracy <= commonest + 0.02 * (1 - commonest)


def has_collapsed(robust_accuracy: float, peak: float) -> bool:
    """Catastrophic overfitting: robust accuracy fell by over 20 points, or by over 10 points and two thirds."""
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
        answers = torch.cat([model(x).argmax(1) for x in inputs.split(len(loop.progress.probe[0][1]))])
    if at_chance(clean := float((answers.cpu() == probe.y).float().mean()), probe.y):
        warnings.warn(
            f"{AT_CHANCE} after epoch {record['epoch']} ({clean:.0%} on clean training samples). "
            f"Check the units of eps ({loop.threat}), or try eps_warmup, another learning rate or more epochs",
            stacklevel=2,
        )


def _mend_collapse(loop: Loop, recover: bool, record: Epoch) -> None:
    progress = loop.progress
    probe = progress.first_samples().first(max(_FEWEST_PROBED, int(progress.sums[-1]) // 32))
    clean, robust = validation.accuracies(loop.model, probe, loop.threat, 5, progress.batch_size, loop.group)
    record[_PROBE] = robust
    # A model that gives one answer to everything is "robust" on that class: no peak to fall from.
    if (progress.peak is None or robust >= progress.peak[_PROBE]) and not at_chance(clean, probe.y):
        progress.peak, progress.peak_weights = record, copy.deepcopy(dict(loop.result.state_dict()))
    adversaries = [learner.adversary for learner in loop.update.learners]
    attack = adversaries[0].settings
    # A collapse in the first epochs leaves no peak. It shows in a model that beats its own attack, and no other.
    whole = attack.ratio == 1 and attack.eps_factor >= 1 and record["epoch"] - 1 >= attack.eps_warmup
    settled = loop.update.count >= _UPDATES_TO_SETTLE  # until then BatchNorm's running statistics lag
    hollow = whole and settled and record["accuracy"] > max(0.5, 5 * robust)
    peak = progress.peak or record
    if not (hollow or has_collapsed(robust, peak[_PROBE])):
        return
    finding = f"catastrophic overfitting in epoch {record['epoch']}: robust accuracy is {robust:.0%}"
    if peak is not record and progress.peak_weights:
        finding += f", down from {peak[_PROBE]:.0%}. The weights of epoch {peak['epoch']} are restored"
        for model in (loop.model, loop.result):
            model.load_state_dict(progress.peak_weights)
    if recover and adversaries[0].splits < _MOST_SPLITS:
        for adversary in adversaries:
            adversary.splits *= 2
        record["recovered"] = f"{finding}; training goes on with {adversaries[0].splits} attack steps"
    else:
        loop.stop(f"{finding}; use more attack steps to train further")
    warnings.warn(record.get("recovered") or str(progress.stopped), stacklevel=2)


def monitors(loop: Loop, settings: Settings, held_out: Samples | None) -> list[Callback]:
    """Those that every fit has."""
    own, objective, adversary = (
        settings.part(ValidationSettings),
        loop.context.objective,
        loop.update.learners[0].adversary,
    )
    one_step = objective.one_step or (objective.takes_attack and adversary.attack is None and adversary.steps == 1)
    collapse = [partial(_mend_collapse, loop, own.on_collapse == "recover")] * (
        one_step and own.on_collapse != "ignore"
    )
    return [partial(_warn_of_chance, loop), *collapse, *validation.validating(loop, own, held_out)]
