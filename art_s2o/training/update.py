"""One update of the weights: attack, AWP, loss with S²O, optimiser step, average. No value is read to the host."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from art_s2o import distributed
from art_s2o.attacks import Attack
from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.data.arrays import hard, soft
from art_s2o.data.batches import Shard
from art_s2o.network import Forward, as_logits, autocast, count_classes, device_of, frozen, frozen_statistics
from art_s2o.s2o import S2ORegularizer
from art_s2o.settings import Training
from art_s2o.threat import ThreatModel
from art_s2o.training.adversary import Adversary
from art_s2o.training.awp import perturbed_weights
from art_s2o.training.compiling import Compiled
from art_s2o.training.criterion import Criterion
from art_s2o.training.objectives import Batch, Clean, Objective
from art_s2o.training.recompute import recomputed_activations

_FEWEST_CLEAN = 16


class _Examples(NamedTuple):
    x: Tensor
    x_adv: Tensor
    label: Tensor
    target: Tensor
    share: float


def _logits(model: nn.Module, x: Tensor) -> Tensor:
    return as_logits(model(x)).float()


class Update:
    """Call it with the batches of one update. It returns their loss, S²O term and accuracy, as one tensor."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        threat: ThreatModel,
        settings: Training,
        objective: Objective,
        num_classes: int,
        loss: Callable[[Tensor, Tensor], Tensor] | None,
        attack: Attack | None,
    ) -> None:
        if attack is not None and not objective.takes_attack:
            raise ValueError(f"the method {type(objective).__name__} makes its own examples; pass eps, not an attack")
        self.model, self.optimizer, self.settings, self.objective = model, optimizer, settings, objective
        self.device = device_of(model)
        self.criterion = Criterion(loss, settings.label_smoothing)
        self.adversary = Adversary(threat, settings, attack, num_classes)
        alpha = (
            objective.soft_label_alpha if settings.alpha is None and settings.form == "soft-label" else settings.alpha
        )
        variant: dict[str, Any] = settings.laplace
        self.s2o = S2ORegularizer(model, settings.form, alpha, layers=settings.layers, **variant)
        self.alpha = self.s2o.alpha
        self.average = ModelEmaV3(model) if settings.average else None
        self.count = 0
        # A CUDA graph's gradients are overwritten by its next replay, so they cannot be accumulated across replays.
        graphs = settings.accumulate == 1 and not settings.awp and not (self.s2o.alpha or objective.uses_clean_logits)
        self._logits = Compiled(_logits, None, "training pass", graphs) if settings.compile else _logits

    def prepare(self, x: Tensor, target: Tensor, keep_precision: bool = False) -> None:
        """Check the model against a batch, and probe the fast paths."""
        with frozen(self.model):
            if (classes := count_classes(self.model, x)) != self.adversary.num_classes:
                raise ValueError(f"the model has {classes} outputs, but there are {self.adversary.num_classes} classes")
            self.adversary.prepare(self.model, x, hard(target), keep_precision)
            if self.count == 0 and not isinstance(self.objective, Clean):
                self._check_gradient(x[:4], hard(target[:4]))

    def _check_gradient(self, x: Tensor, y: Tensor) -> None:
        gradient, logits = input_gradient(self.adversary.model, margin, x, y)
        if not gradient.any() and not torch.equal(logits, logits[:1].expand_as(logits)):
            raise ValueError(
                "the model passes no gradient to its input, so the attack would do nothing. "
                "Remove the rounding, detach or no_grad from its forward pass"
            )

    def _autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, bool(self.settings.amp))

    def _forward(self, x: Tensor) -> Tensor:
        with self._autocast(), nullcontext() if self.settings.compile else recomputed_activations():
            return self._logits(self.model, x)

    def _examples(self, shard: Shard, total: int) -> _Examples:
        x, label, share = self.adversary.model.arrange(shard.x), shard.target, len(shard.x) / total
        attacked = math.ceil(self.settings.ratio * len(x))
        if attacked == 0:
            return _Examples(x, x, label, label, share)
        if attacked == len(x):
            x_adv, target = self.objective.examples(self.adversary, x, label)
            return _Examples(x, x_adv, label, target, share)
        chosen = torch.randperm(len(x), device=x.device)[:attacked]
        part, part_target = self.objective.examples(
            self.adversary, self.adversary.model.arrange(x[chosen]), label[chosen]
        )
        target = soft(label, self.adversary.num_classes) if part_target.ndim == 2 else label
        return _Examples(x, x.index_put((chosen,), part), label, target.index_put((chosen,), part_target), share)

    def _batch(self, examples: _Examples) -> Batch:
        forward: Forward = self._forward
        return Batch(forward, self.criterion, examples.x, examples.x_adv, hard(examples.label), examples.target)

    def _plain_losses(self, group: Sequence[_Examples]) -> Iterator[Tensor]:
        for examples in group:
            fit, consistency = self.objective(self._batch(examples))
            yield examples.share * (fit + consistency)

    def _clean_penalty(self, examples: _Examples) -> Tensor:
        """The clean half of ``laplace``, on part of every few batches, and weighted to make up for the others."""
        if self.count % self.settings.clean_interval:
            return torch.zeros((), device=self.device)
        size = max(_FEWEST_CLEAN, math.ceil(self.settings.clean_share * len(examples.x)))
        with frozen_statistics(self.model), self.s2o.record():
            self._forward(examples.x[:size])
        penalty = self.settings.clean_interval * self.s2o.penalty(stream="clean")
        (examples.share * self.s2o.alpha * penalty / 2).backward()
        return penalty.detach()

    def _backward(self, examples: _Examples) -> Tensor:
        batch, penalty = self._batch(examples), torch.zeros((), device=self.device)
        if self.s2o.alpha:
            both = self.objective.uses_clean_logits or self.s2o.form == "soft-label" or batch.x_adv is batch.x
            clean_penalty = None if both else self._clean_penalty(examples)
            with self.s2o.record():
                if both:
                    _ = batch.clean_logits
                _ = batch.adversarial_logits
            penalty = self.s2o.penalty(examples.label)
            if clean_penalty is not None:
                penalty = (clean_penalty + penalty) / 2
        fit, consistency = self.objective(batch)
        loss = self.s2o.combine(fit, penalty) + consistency
        (examples.share * loss).backward()
        logits = vars(batch).get("adversarial_logits", vars(batch).get("clean_logits"))
        accuracy = torch.zeros_like(penalty) if logits is None else (logits.argmax(1) == batch.y).float().mean()
        return examples.share * torch.stack([loss, penalty, accuracy]).detach()

    def __call__(self, shards: Sequence[Shard], epochs_done: float) -> Tensor:
        settings = self.settings
        if settings.compile:
            torch.compiler.cudagraph_mark_step_begin()
        self.optimizer.zero_grad()
        self.adversary.scale = min(1.0, epochs_done / settings.eps_warmup) if settings.eps_warmup else 1.0
        self.s2o.alpha = self.alpha * (min(1.0, epochs_done / settings.alpha_warmup) if settings.alpha_warmup else 1.0)
        total = sum(shard.batch_size for shard in shards)
        with frozen(self.model), self._autocast():
            self.adversary.model.refresh()
            group = [self._examples(shard, total) for shard in shards]
        gamma = self.objective.awp_gamma if settings.awp_gamma is None else settings.awp_gamma
        perturb = settings.awp and epochs_done > settings.awp_warmup
        with perturbed_weights(self.model, self._plain_losses(group), gamma) if perturb else nullcontext():
            metrics = torch.stack([self._backward(examples) for examples in group]).sum(0)
            self._synchronize(metrics)
            if settings.clip_grad:
                nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip_grad)
            self.optimizer.step()
        if self.average is not None:
            self.average.decay = min(settings.average, (1 + self.count) / (10 + self.count))
            self.average.update(self.model)
        self.count += 1
        return metrics

    def _synchronize(self, metrics: Tensor) -> None:
        """The update's one message between ranks: gradients, BatchNorm's statistics and the metrics."""
        if (ranks := distributed.world_size()) > 1:
            gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
            statistics = [
                buffer for name, buffer in self.model.named_buffers() if name.endswith(("running_mean", "running_var"))
            ]
            distributed.add_up([*gradients, *statistics, metrics])
            if statistics:
                torch._foreach_div_(statistics, ranks)
