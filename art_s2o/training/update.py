"""One update of the weights. It knows no method and no plug-in by name, and reads no value to the host."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from art_s2o.attacks import Attack
from art_s2o.data.batches import Shard
from art_s2o.network import device_of
from art_s2o.support import hardware
from art_s2o.support.store import State
from art_s2o.training.adversary import Adversary
from art_s2o.training.batch import Batch
from art_s2o.training.criterion import Criterion
from art_s2o.training.learner import Learner
from art_s2o.training.plugin import Context, Plugin, Step
from art_s2o.training.settings import AttackSettings, ShortcutSettings, Training
from art_s2o.training.shortcuts.muon import native_arithmetic
from art_s2o.training.shortcuts.status import in_one_line, why_not_compiled
from art_s2o.training.stateful import Stateful

_UPDATES_BETWEEN_PROBES = 32  # at least: one at each of a few short epochs would cost what bfloat16 saves


@contextmanager
def _inside(blocks: Iterable[AbstractContextManager[object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block)
        yield


class Update:
    """Call it with the batches of one update. It returns their ``figures`` as one tensor.

    An ensemble's loss is the sum over its members, so that each learns as it would alone; the figures are their mean.
    """

    def __init__(
        self,
        context: Context,
        optimizer: torch.optim.Optimizer,
        settings: Training,
        plugins: dict[str, Plugin],
        criterion: Criterion,
        attack: Attack | None,
    ) -> None:
        objective, shortcuts = context.objective, settings.part(ShortcutSettings)
        if attack is not None and not objective.takes_attack:
            raise ValueError(f"the method {type(objective).__name__} makes its own examples; pass eps, not an attack")
        self.context, self.model, self.optimizer, self.device = (
            context,
            context.model,
            optimizer,
            device_of(context.model),
        )
        self.plugins = {key: plugin for key, plugin in plugins.items() if plugin.active}
        self.figures = ["loss", *(name for plugin in plugins.values() for name in plugin.figures), "accuracy"]
        again = objective.uses_clean_logits or any(plugin.runs_model for plugin in self.plugins.values())
        once = len(context.members) == settings.accumulate == 1 and not again
        shared = context.threat, settings.part(AttackSettings), shortcuts, attack, context.num_classes
        self.learners = [Learner(shortcuts, objective, criterion, Adversary(m, *shared), once) for m in context.members]
        self._clip_grad, self._shortcuts, self._cudnn = (
            settings.clip_grad,
            shortcuts,
            hardware.describe(self.device).cudnn,
        )
        self._graphs = self._cudnn and why_not_compiled(self.model, shortcuts) is None
        self.count = self._next_probe = 0
        self.started = False

    def prepare(self, x: Tensor, target: Tensor, samples: int | None, keep_precision: bool = False) -> None:
        """Check the model against a batch, probe the fast paths, and start the plug-ins if they have not been."""
        self.context.threat.check_rows(x, samples)
        keep_precision |= self.count < self._next_probe
        if not keep_precision:
            self._next_probe = self.count + _UPDATES_BETWEEN_PROBES
        for learner in self.learners:
            for wrapper in set(learner.model.modules()) - set(self.model.modules()):  # a member's own preprocessing
                wrapper.training = self.model.training
            learner.prepare(x, target, self.count == 0, keep_precision)
        self.context.samples = samples
        for plugin in () if self.started else self.plugins.values():
            plugin.start(x)
        self.started = True

    def __call__(self, shards: Sequence[Shard], epochs_done: float) -> Tensor:
        step, plugins = Step(self.count, epochs_done), self.plugins.values()
        self.optimizer.zero_grad()
        with self._on_the_card(), _inside(plugin.around_step(step) for plugin in plugins):
            for member, learner in enumerate(self.learners):
                step.batches += learner.examples(step, shards, member)
            with _inside(plugin.around_gradients(step) for plugin in plugins):
                figures = torch.stack([self._backward(step, replace(batch)) for batch in step.batches]).sum(0)
                for plugin in plugins:
                    if (penalty := plugin.weight_penalty(step)) is not None:
                        (penalty / self.context.group.size).backward()
                self._descend(figures)
        for plugin in plugins:
            plugin.after_step(step)
        self.count += 1
        return figures / len(self.learners)

    def _backward(self, step: Step, batch: Batch) -> Tensor:
        """Add the batch's share to the gradients, and give its share of the figures."""
        penalties = sum(plugin.penalty(step, batch) for plugin in self.plugins.values())
        fit, consistency = self.context.objective(batch)
        loss = batch.fit_weight * fit + penalties + consistency
        (batch.share * loss).backward()
        found, zero = batch.figures | {"loss": loss, "accuracy": batch.accuracy()}, loss.new_zeros(())
        return batch.share * torch.stack([found.get(name, zero).detach().reshape(()) for name in self.figures])

    def _descend(self, figures: Tensor) -> None:
        """The optimiser's step, after the one message between ranks: gradients, BatchNorm's statistics and figures."""
        if (group := self.context.group).size > 1:
            gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
            statistics = [b for name, b in self.model.named_buffers() if name.endswith(("running_mean", "running_var"))]
            group.add_up([*gradients, *statistics, figures])
            if statistics:
                torch._foreach_div_(statistics, group.size)
        if self._clip_grad:
            nn.utils.clip_grad_norm_(self.model.parameters(), self._clip_grad)
        with native_arithmetic(self.optimizer, self.device):
            self.optimizer.step()

    def _why_no_tuning(self) -> str | None:
        return hardware.why_no_tuning() if self._shortcuts.shortcuts else "shortcuts is false"

    def _on_the_card(self) -> AbstractContextManager[object]:
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return hardware.tuned_convolutions() if self._cudnn and not self._why_no_tuning() else nullcontext()

    def shortcuts(self) -> str:
        """One line that says which shortcuts are on, and why any is off."""
        own = {"cuDNN autotuning": self._why_no_tuning()} if self._cudnn else {}
        return in_one_line([*(learner.status() for learner in self.learners), own])

    def _parts(self) -> dict[str, Any]:
        learners = {f"learner_{number}": learner for number, learner in enumerate(self.learners)}
        return (
            {"model": self.model, "optimizer": self.optimizer, "objective": self.context.objective}
            | self.plugins
            | learners
        )

    def snapshot(self) -> Callable[[], None]:
        """Copy the weights and all that is learnt beside them, and give the function that puts them back."""
        return partial(self.load_state_dict, copy.deepcopy(self.state_dict()))

    def state_dict(self) -> State:
        counts = {"updates": self.count, "next_probe": self._next_probe}
        return counts | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: State) -> None:
        """Call :meth:`prepare` first."""
        self.count, self._next_probe = state["updates"], state["next_probe"]
        for name, part in self._parts().items():
            own = isinstance(part, Stateful)  # torch's modules and optimisers move their tensors themselves
            part.load_state_dict(
                tree_map_only(Tensor, lambda t: t.to(self.device), state[name]) if own else state[name]
            )
