"""One network's share of an update: its examples, and its training pass on the fast path."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.data.arrays import hard, soft
from art_s2o.data.batches import Shard
from art_s2o.network import autocast, count_classes, device_of, frozen, logits_of
from art_s2o.network.modes import frozen_but_for_batch_statistics
from art_s2o.network.prepared import CHANNELS_LAST
from art_s2o.support import hardware
from art_s2o.support.store import State
from art_s2o.training.adversary import Adversary
from art_s2o.training.batch import Batch
from art_s2o.training.criterion import Criterion
from art_s2o.training.objectives import Clean, Objective
from art_s2o.training.plugin import Step
from art_s2o.training.settings import ShortcutSettings
from art_s2o.training.shortcuts.compiling import Compiled
from art_s2o.training.shortcuts.recompute import can_recompute, recomputed_activations
from art_s2o.training.shortcuts.status import Status, why_not_compiled
from art_s2o.training.shortcuts.survey import Survey


def _logits(model: nn.Module, x: Tensor) -> Tensor:
    return logits_of(model, x).float()


class Learner:
    """A model, or one member of an ensemble. ``once`` says that a step has one training pass in all."""

    def __init__(
        self, settings: ShortcutSettings, objective: Objective, criterion: Criterion, adversary: Adversary, once: bool
    ) -> None:
        self.model = model = adversary.module
        self.settings, self.objective, self.criterion, self.adversary = settings, objective, criterion, adversary
        if objective.own_attack_loss:
            adversary.take_settings()
        self.device = device_of(model)
        self._hardware, self._fragile = hardware.describe(self.device), False
        # A CUDA graph's gradients are overwritten by its next replay, so they cannot be accumulated across replays.
        graphs = once and self._hardware.cudnn
        self._logits = Compiled(_logits, "training pass", why_not_compiled(model, settings), graphs)
        self._has_norms = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())

    def prepare(self, x: Tensor, target: Tensor, first: bool, keep_precision: bool) -> None:
        """Check the model against a batch, and probe the fast paths."""
        with frozen(self.model):
            if (classes := count_classes(self.model, x)) != self.adversary.num_classes:
                raise ValueError(f"the model has {classes} outputs, but there are {self.adversary.num_classes} classes")
            survey = Survey(self.model, x)
            self._fragile = survey.fragile
            self.adversary.prepare(x, hard(target), survey, keep_precision)
            if first and not isinstance(self.objective, Clean):
                self._check_gradient(x[:4], hard(target[:4]))

    def _check_gradient(self, x: Tensor, y: Tensor) -> None:
        gradient, logits = input_gradient(self.adversary.model, margin, x, y)
        if not gradient.any() and not torch.equal(logits, logits[:1].expand_as(logits)):
            raise ValueError(
                "the model passes no gradient to its input, so the attack would do nothing. "
                "Remove the rounding, detach or no_grad from its forward pass"
            )

    @property
    def _recomputes(self) -> bool:
        """bfloat16 and the compiler save that memory by themselves, and cuDNN has a BatchNorm of its own."""
        plain = bool(self.adversary.precision.update_off and self._logits.off)
        return plain and self.settings.shortcuts and self._has_norms and not self._hardware.cudnn and can_recompute()

    def _forward(self, usual: bool, x: Tensor) -> Tensor:
        precision = self.adversary.precision
        with precision.block(not precision.update_off), recomputed_activations() if self._recomputes else nullcontext():
            if self._fragile:  # the compiler would choose channels-last again
                return _logits(self.model, x.contiguous())
            return (self._logits if usual else _logits)(self.model, x)

    def status(self) -> Status:
        """Each shortcut that concerns this network, with the reason why it is off."""
        status = self.adversary.status()
        if isinstance(self.objective, Clean):
            status = {name: reason for name, reason in status.items() if name == CHANNELS_LAST}
        fragile = "oneDNN may crash on this model's narrow strided 1x1 convolution" if self._fragile else None
        if fragile and self.adversary.model.channels_last:
            status[f"{CHANNELS_LAST} update"] = fragile
        status |= {
            "bfloat16 update": self.adversary.precision.update_off,
            "compiled update": self._logits.off or fragile,
        }
        if self._hardware.cudnn and self._logits.active:
            status["CUDA graph of the update"] = None if self._logits.graphs else "the model runs several times in it"
        return status | ({"recomputed activations": None} if self._recomputes else {})

    def examples(self, step: Step, shards: Sequence[Shard], member: int) -> list[Batch]:
        """The step's batches, attacked at its radius."""
        settings, total = self.adversary.settings, sum(shard.batch_size for shard in shards)
        self.adversary.scale = settings.eps_factor * step.warmed(settings.eps_warmup)
        freeze = frozen_but_for_batch_statistics if settings.attack_batch_statistics else frozen
        batches = []
        with freeze(self.model), autocast(self.device, bool(self.settings.amp) and self.adversary.bfloat16):
            self.adversary.model.refresh()
            for x, label, _, usual, ids in shards:
                x, self.adversary.usual = self.adversary.model.arrange(x), usual
                self.adversary.face(step.number, x, ids)
                x_adv, target = self._attack(x, label, math.ceil(settings.ratio * len(x)))
                given = (x, x_adv, hard(label), target, label, ids, member, len(x) / total)
                batches.append(Batch(partial(self._forward, usual), self.criterion, *given))
        return batches

    def _attack(self, x: Tensor, label: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Examples in place of ``count`` of the samples, and all the targets."""
        if count in (0, len(x)):
            return self.objective.examples(self.adversary, x, label) if count else (x, label)
        chosen = torch.randperm(len(x), device=x.device)[:count]
        self.adversary.threat = self.adversary.threat.at(chosen, x)
        part, target = self.objective.examples(self.adversary, self.adversary.model.arrange(x[chosen]), label[chosen])
        label = soft(label, self.adversary.num_classes) if target.ndim == 2 else label
        return x.index_put((chosen,), part), label.index_put((chosen,), target)

    def state_dict(self) -> State:
        return {"attack_bfloat16": self.adversary.precision.passed, "splits": self.adversary.splits}

    def load_state_dict(self, state: State) -> None:
        self.adversary.precision.passed, self.adversary.splits = state["attack_bfloat16"], state["splits"]
