"""What combines with any method: the base of every plug-in, and what it is told."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from art_s2o.support.group import Group
from art_s2o.threat import ThreatModel
from art_s2o.training import settings
from art_s2o.training.batch import Batch
from art_s2o.training.objectives import Objective
from art_s2o.training.stateful import Stateful


@dataclass
class Context:
    """What stays the same throughout training.

    Attributes:
        model: The model in training. It takes raw input.
        members: Its members if it is an ensemble, else itself alone.
        group: The processes that train together. Each has its own plug-ins, and sees its own share of a batch.
        samples: How many different ids there are, if that is known. It is set before :meth:`Plugin.start`.
        average: The weight average, a model in eval mode, if ``average`` is set. Likewise.
    """

    model: nn.Module
    members: list[nn.Module]
    objective: Objective
    threat: ThreatModel
    num_classes: int
    seed: int
    group: Group
    samples: int | None = None
    average: nn.Module | None = None


@dataclass
class Step:
    """One update of the weights.

    Attributes:
        number: How many came before it.
        epochs_done: How far training is at its end.
        batches: Its batches for each member, once the examples are made.
    """

    number: int
    epochs_done: float
    batches: list[Batch] = field(default_factory=list)

    def warmed(self, epochs: float) -> float:
        """From 0 to 1 over the first ``epochs`` of training."""
        return min(1.0, self.epochs_done / epochs) if epochs else 1.0


class Plugin(Stateful):
    """Something that is added to any method. A subclass overrides the hooks that it needs, and goes in ``plugins``.

    A step runs :meth:`around_step` (examples, :meth:`around_gradients` (each batch's :meth:`penalty` and objective,
    :meth:`weight_penalty`, the optimiser)), then :meth:`after_step`. Its attributes are saved with a run.

    Attributes:
        Settings: A subclass of :class:`art_s2o.training.Settings`. Users give its fields like any other setting.
        settings: Their values.
        figures: Names of what :meth:`penalty` puts in ``batch.figures``. Each epoch's record has their means.
        runs_model: Whether it may run the model in train mode, and so rules out a CUDA graph of that pass.
    """

    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    figures: ClassVar[tuple[str, ...]] = ()
    runs_model: ClassVar[bool] = True

    def __init__(self, settings: Any, context: Context) -> None:
        self.settings, self.context = settings, context

    @property
    def active(self) -> bool:
        """Whether its settings leave it anything to do. If not, no hook is called."""
        return True

    def start(self, x: Tensor) -> None:
        """Make its state: before a fit's first step, and before a saved state is loaded. ``x`` is some input."""

    def around_step(self, step: Step) -> AbstractContextManager[object]:
        """A block around the attack and all that follows it, up to the optimiser's step."""
        return nullcontext()

    def around_gradients(self, step: Step) -> AbstractContextManager[object]:
        """A block that begins once the examples are made, and ends after the optimiser's step."""
        return nullcontext()

    def penalty(self, step: Step, batch: Batch) -> Tensor | float:
        """A scalar that is added to the batch's loss."""
        return 0.0

    def weight_penalty(self, step: Step) -> Tensor | None:
        """A scalar that depends on the weights alone. Its gradient is added once a step, and it is not logged."""
        return None

    def after_step(self, step: Step) -> None:
        """Act on the new weights."""
