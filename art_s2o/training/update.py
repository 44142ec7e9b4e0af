"""One update of the weights: attack, AWP, losses, optimiser step, clipping, average. No value is read to the host."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from art_s2o import distributed, hardware
from art_s2o.attacks import Attack
from art_s2o.data.batches import Shard
from art_s2o.network import device_of, members_of, supernets
from art_s2o.randomness import derive
from art_s2o.settings import Training
from art_s2o.spectral import LOTOS, SpectralClipping
from art_s2o.threat import ThreatModel
from art_s2o.training.adversary import Adversary
from art_s2o.training.awp import perturbed_weights
from art_s2o.training.criterion import Criterion
from art_s2o.training.learner import Learner
from art_s2o.training.muon import native_arithmetic
from art_s2o.training.objectives import Objective
from art_s2o.training.shortcuts import in_one_line, why_not_compiled

_UPDATES_BETWEEN_PROBES = 32  # at least: one at each of a few short epochs would cost what bfloat16 saves


class Update:
    """Call it with the batches of one update. It returns their loss, S²O term and accuracy, as one tensor.

    An ensemble's loss is the sum over its members, so that each learns as it would alone; the metrics are their mean.
    """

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
        self._supernets = supernets(model)
        self.model, self.optimizer, self.settings, self.objective = model, optimizer, settings, objective
        self.device = device_of(model)
        self._cudnn = hardware.describe(self.device).cudnn
        members, criterion = members_of(model), Criterion(loss, settings.label_smoothing)
        self.learners = [
            Learner(
                m,
                settings,
                objective,
                criterion,
                Adversary(m, threat, settings, attack, num_classes),
                len(members) == 1,
            )
            for m in members
        ]
        self.lotos: LOTOS | None = None
        self.clipping: SpectralClipping | None = None
        self.average = ModelEmaV3(model, exclude_buffers=not settings.average_statistics) if settings.average else None
        self.count = self._next_probe = 0

    def prepare(self, x: Tensor, target: Tensor, keep_precision: bool = False) -> None:
        """Check the model against a batch, probe the fast paths, and find the layers' shapes."""
        settings = self.settings
        keep_precision |= self.count < self._next_probe
        if not keep_precision:
            self._next_probe = self.count + _UPDATES_BETWEEN_PROBES
        for learner in self.learners:
            for wrapper in set(learner.model.modules()) - set(self.model.modules()):  # a member's own preprocessing
                wrapper.training = self.model.training
            learner.prepare(x, target, self.count == 0, keep_precision)
        if settings.lotos and self.lotos is None:
            self.lotos = LOTOS(self.model, x, settings.lotos_k, settings.lotos_mal)
        if settings.spectral_limit and self.clipping is None:
            self.clipping = SpectralClipping(self.model, x, settings.spectral_limit)

    def _why_no_tuning(self) -> str | None:
        return hardware.why_no_tuning() if self.settings.shortcuts else "shortcuts is false"

    def shortcuts(self) -> str:
        """One line that says which shortcuts are on, and why any is off."""
        own = {"cuDNN autotuning": self._why_no_tuning()} if self._cudnn else {}
        return in_one_line([*(learner.status() for learner in self.learners), own])

    def __call__(self, shards: Sequence[Shard], epochs_done: float) -> Tensor:
        settings = self.settings
        if self._cudnn and why_not_compiled(self.model, settings) is None:
            torch.compiler.cudagraph_mark_step_begin()
        self.optimizer.zero_grad()
        with ExitStack() as stack:
            if self._cudnn and not self._why_no_tuning():
                stack.enter_context(hardware.tuned_convolutions())
            for number, supernet in enumerate(self._supernets):
                stack.enter_context(supernet.sampled(derive(settings.seed or 0, self.count, number)))
            metrics = self._step(shards, epochs_done)
        if self.clipping is not None and self.count % settings.spectral_interval == 0:
            self.clipping(self.count)
        if self.average is not None:
            self.average.decay = min(settings.average, (1 + self.count) / (10 + self.count))
            self.average.update(self.model)
        self.count += 1
        return metrics

    def _step(self, shards: Sequence[Shard], epochs_done: float) -> Tensor:
        settings = self.settings
        work = [(learner, learner.attack(shards, epochs_done)) for learner in self.learners]
        gamma = self.objective.awp_gamma if settings.awp_gamma is None else settings.awp_gamma
        perturb = settings.awp and epochs_done > settings.awp_warmup
        plain_losses = chain.from_iterable(learner.plain_losses(group) for learner, group in work)
        with perturbed_weights(self.model, plain_losses, gamma) if perturb else nullcontext():
            parts = [learner.backward(examples, self.count) for learner, group in work for examples in group]
            metrics = torch.stack(parts).sum(0) / len(work)
            if self.lotos is not None:
                (settings.lotos / distributed.world_size() * self.lotos()).backward()
            self._synchronize(metrics)
            if settings.clip_grad:
                nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip_grad)
            with native_arithmetic(self.optimizer, self.device):
                self.optimizer.step()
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

    def _parts(self) -> dict[str, Any]:
        parts = {f"learner_{number}": learner for number, learner in enumerate(self.learners)}
        others = {
            "objective": self.objective,
            "optimizer": self.optimizer,
            "lotos": self.lotos,
            "clipping": self.clipping,
        }
        return {name: part for name, part in {**parts, **others}.items() if part is not None}

    def snapshot(self) -> Callable[[], None]:
        """Copy the weights and all that is learnt beside them, and give the function that puts them back."""
        model, average = self.model, self.model if self.average is None else self.average.module
        parts: dict[Any, Any] = {part: part.state_dict() for part in (model, average, self.optimizer)}
        parts |= {learner.s2o: learner.s2o.state_dict() for learner in self.learners}
        parts |= {part: part.state_dict() for part in (self.lotos, self.clipping) if part is not None}
        states, spectral = copy.deepcopy(list(parts.values())), (self.lotos, self.clipping)

        def restore() -> None:
            self.lotos, self.clipping = spectral
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)

        return restore

    def state_dict(self) -> dict[str, Any]:
        counts = {"updates": self.count, "next_probe": self._next_probe}
        return counts | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call :meth:`prepare` first."""
        self.count, self._next_probe = state["updates"], state.get("next_probe", 0)
        state = state | {"objective": tree_map_only(Tensor, lambda t: t.to(self.device), state.get("objective", {}))}
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
