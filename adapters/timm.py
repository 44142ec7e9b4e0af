"""S²O, and optionally the attack, as a task for timm's ``train.py`` (timm 1.0.23 or later)."""

from collections.abc import Callable, Sequence

from timm.task import ClassificationTask
from torch import Tensor, nn

from art_s2o.adapters.loss import AdversarialLoss
from art_s2o.attacks import PGD


class S2OTask(ClassificationTask):
    """timm's ``ClassificationTask`` with S²O in its loss. ``task(images, labels)`` gives ``output`` and ``loss``.

    Args:
        form: With ``alpha`` and ``layers``, as in :class:`art_s2o.S2ORegularizer`.
        attack: One of :mod:`art_s2o.attacks`, with eps in pixel units, for adversarial training. Without one the
            task trains on the input as it comes.
        mean: What the loader subtracted (``data_config["mean"]``). The attack needs it to get back to pixels.
        std: What the loader divided by.
        **options: For ``ClassificationTask``.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        form: str = "laplace",
        alpha: float | None = None,
        layers: str | Sequence[str] | None = None,
        attack: PGD | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        **options: object,
    ) -> None:
        super().__init__(model, criterion, **options)
        if attack is not None and (mean is None or std is None):
            raise ValueError("an attack needs the loader's mean and std, so that eps is in pixel units")
        loss = AdversarialLoss(model, attack, mean=mean, std=std, form=form, alpha=alpha, layers=layers)
        self.s2o, self.attack, self._examples = loss.s2o, attack, loss.examples

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        input = self._examples(self.trainable_module, input, target)
        with self.s2o.record():
            result = super().forward(input, target)
        return result | {"loss": self.s2o(result["loss"], target)}

    def get_task_state(self, module: nn.Module | None = None, ema: bool = False) -> dict[str, Tensor]:
        return {} if ema else self.s2o.state_dict()

    def load_task_state(
        self, state: dict[str, Tensor] | None, strict: bool = True, module: nn.Module | None = None, ema: bool = False
    ) -> None:
        if state and not ema:
            self.s2o.load_state_dict(state)
