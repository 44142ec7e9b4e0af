"""One batch with its examples, as objectives and plug-ins see it."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from art_s2o.network import Forward
from art_s2o.training.criterion import Criterion


@dataclass(eq=False)
class Batch:
    """What an objective or a plug-in computes its term from. Each kind of logits costs one forward pass, on first use.

    Attributes:
        model: Gives the float32 logits of any input, in train mode.
        criterion: The fit loss, with the user's class weights and label smoothing.
        x: The clean inputs.
        x_adv: The examples made from them.
        y: Class indices.
        target: What ``x_adv`` should be classified as: indices, or rows of probabilities.
        label: What ``x`` should be classified as, likewise.
        ids: Each sample's row in the training data. A loader may give them as a third item; else they are None.
        member: Which member of an ensemble the batch is for.
        share: Its part of all the samples of this step.
        fit_weight: What the objective's fit term is multiplied by. A plug-in's ``penalty`` may change it.
        figures: Where a plug-in puts a scalar tensor for each of its ``figures``.
    """

    model: Forward
    criterion: Criterion
    x: Tensor
    x_adv: Tensor
    y: Tensor
    target: Tensor
    label: Tensor | None = None
    ids: Tensor | None = None
    member: int = 0
    share: float = 1.0
    fit_weight: float = 1.0
    figures: dict[str, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def clean_logits(self) -> Tensor:
        """The model's logits on ``x``."""
        return self.model(self.x)

    @cached_property
    def adversarial_logits(self) -> Tensor:
        """The model's logits on ``x_adv``."""
        return self.clean_logits if self.x_adv is self.x else self.model(self.x_adv)

    def accuracy(self) -> Tensor:
        """On the examples, or on the clean inputs if only those were run. It costs no pass."""
        logits = vars(self).get("adversarial_logits", vars(self).get("clean_logits"))
        return self.x.new_zeros(()) if logits is None else (logits.argmax(1) == self.y).float().mean()
