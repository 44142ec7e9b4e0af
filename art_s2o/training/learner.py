"""One network's share of an update: its attack, and the gradient of its loss with S²O."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from art_s2o import hardware
from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.data.arrays import hard, soft
from art_s2o.data.batches import Shard
from art_s2o.network import as_logits, autocast, count_classes, device_of, frozen, frozen_statistics
from art_s2o.network.modes import frozen_but_for_batch_statistics
from art_s2o.network.prepared import CHANNELS_LAST
from art_s2o.s2o import S2ORegularizer
from art_s2o.settings import Training
from art_s2o.training.adversary import Adversary
from art_s2o.training.compiling import Compiled
from art_s2o.training.criterion import Criterion
from art_s2o.training.objectives import Batch, Clean, Objective
from art_s2o.training.recompute import recomputed_activations
from art_s2o.training.shortcuts import Status, why_not_compiled
from art_s2o.training.survey import Survey

_FEWEST_CLEAN = 16


class Examples(NamedTuple):
    x: Tensor
    x_adv: Tensor
    label: Tensor
    target: Tensor
    share: float
    usual: bool


def _logits(model: nn.Module, x: Tensor) -> Tensor:
    return as_logits(model(x)).float()


def _warmed(epochs_done: float, warmup: float) -> float:
    return min(1.0, epochs_done / warmup) if warmup else 1.0


class Learner:
    """A model, or one member of an ensemble. ``alone`` says that it is the only one in its update."""

    def __init__(
        self,
        model: nn.Module,
        settings: Training,
        objective: Objective,
        criterion: Criterion,
        adversary: Adversary,
        alone: bool,
    ) -> None:
        self.model, self.settings, self.objective = model, settings, objective
        self.criterion, self.adversary, self.device = criterion, adversary, device_of(model)
        if objective.own_attack_loss:
            adversary.take_settings()
        alpha = (
            objective.soft_label_alpha if settings.alpha is None and settings.form == "soft-label" else settings.alpha
        )
        variant: dict[str, Any] = settings.laplace
        self.s2o = S2ORegularizer(model, settings.form, alpha, layers=settings.layers, **variant)
        self.alpha = self.s2o.alpha
        # Every sample weighs the same. Giving the few clean ones half of the penalty adds noise, which costs accuracy.
        self._clean_weight = settings.clean_share / (settings.clean_share + settings.clean_interval)
        # A CUDA graph's gradients are overwritten by its next replay, so they cannot be accumulated across replays.
        once = alone and settings.accumulate == 1 and not (settings.awp or self.alpha or objective.uses_clean_logits)
        self._hardware, self._fragile = hardware.describe(self.device), False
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
        return plain and self.settings.shortcuts and self._has_norms and not self._hardware.cudnn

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

    def attack(self, shards: Sequence[Shard], epochs_done: float) -> list[Examples]:
        """Set the warm-ups for this update, and make its examples."""
        settings, total = self.settings, sum(shard.batch_size for shard in shards)
        self.adversary.scale = settings.eps_factor * _warmed(epochs_done, settings.eps_warmup)
        self.s2o.alpha = self.alpha * _warmed(epochs_done, settings.alpha_warmup)
        freeze = frozen_but_for_batch_statistics if settings.attack_batch_statistics else frozen
        with freeze(self.model), autocast(self.device, bool(settings.amp) and self.adversary.bfloat16):
            self.adversary.model.refresh()
            return [self._examples(shard, total) for shard in shards]

    def _examples(self, shard: Shard, total: int) -> Examples:
        x, label, share = self.adversary.model.arrange(shard.x), shard.target, len(shard.x) / total
        usual = self.adversary.usual = shard.usual
        attacked = math.ceil(self.settings.ratio * len(x))
        if attacked == 0:
            return Examples(x, x, label, label, share, usual)
        if attacked == len(x):
            x_adv, target = self.objective.examples(self.adversary, x, label)
            return Examples(x, x_adv, label, target, share, usual)
        chosen = torch.randperm(len(x), device=x.device)[:attacked]
        part, part_target = self.objective.examples(
            self.adversary, self.adversary.model.arrange(x[chosen]), label[chosen]
        )
        target = soft(label, self.adversary.num_classes) if part_target.ndim == 2 else label
        x_adv, target = x.index_put((chosen,), part), target.index_put((chosen,), part_target)
        return Examples(x, x_adv, label, target, share, usual)

    def _batch(self, examples: Examples) -> Batch:
        forward = partial(self._forward, examples.usual)
        return Batch(forward, self.criterion, examples.x, examples.x_adv, hard(examples.label), examples.target)

    def plain_losses(self, group: Sequence[Examples]) -> Iterator[Tensor]:
        for examples in group:
            fit, consistency = self.objective(self._batch(examples))
            yield examples.share * (fit + consistency)

    def _clean_penalty(self, examples: Examples, count: int) -> Tensor:
        """The clean samples' part of ``laplace``, weighted, from part of every few batches."""
        if count % self.settings.clean_interval:
            return torch.zeros((), device=self.device)
        size = max(_FEWEST_CLEAN, math.ceil(self.settings.clean_share * len(examples.x)))
        with frozen_statistics(self.model), self.s2o.record():
            self._forward(examples.usual, examples.x[:size])
        penalty = self._clean_weight * self.settings.clean_interval * self.s2o.penalty(stream="clean")
        (examples.share * self.s2o.alpha * penalty).backward()
        return penalty.detach()

    def backward(self, examples: Examples, count: int) -> Tensor:
        """Add to the gradients, in update number ``count``. Gives the loss, the S²O term and the accuracy."""
        batch, penalty = self._batch(examples), torch.zeros((), device=self.device)
        if self.s2o.alpha:
            both = self.objective.uses_clean_logits or self.s2o.form == "soft-label" or batch.x_adv is batch.x
            clean_penalty = None if both else self._clean_penalty(examples, count)
            with self.s2o.record():
                if both:
                    _ = batch.clean_logits
                _ = batch.adversarial_logits
            penalty = self.s2o.penalty(examples.label)
            if clean_penalty is not None:
                penalty = clean_penalty + (1 - self._clean_weight) * penalty
        fit, consistency = self.objective(batch)
        loss = self.s2o.combine(fit, penalty) + consistency
        (examples.share * loss).backward()
        logits = vars(batch).get("adversarial_logits", vars(batch).get("clean_logits"))
        accuracy = torch.zeros_like(penalty) if logits is None else (logits.argmax(1) == batch.y).float().mean()
        return examples.share * torch.stack([loss, penalty, accuracy]).detach()

    def state_dict(self) -> dict[str, Any]:
        return {"s2o": self.s2o.state_dict(), "attack_bfloat16": self.adversary.precision.passed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.s2o.load_state_dict(state["s2o"])
        self.adversary.precision.passed = state["attack_bfloat16"]
