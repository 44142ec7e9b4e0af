"""S²O, and optionally the attack, as a task for timm's ``train.py`` (timm 1.0.23 or later)."""

from collections.abc import Callable, Sequence

import torch
from timm.task import ClassificationTask
from torch import Tensor, nn

from art_s2o.attacks import PGD
from art_s2o.data.arrays import hard
from art_s2o.network import frozen, logits_of, unwrap
from art_s2o.s2o import S2ORegularizer
from art_s2o.threat import as_floats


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
        self.s2o, self.attack = S2ORegularizer(model, form, alpha, layers=layers), attack
        self._statistics = torch.from_numpy(as_floats([[0], [1]] if attack is None else [mean, std]))[..., None, None]

    def _adversarial(self, normalized: Tensor, target: Tensor) -> Tensor:
        assert self.attack is not None
        self._statistics = self._statistics.to(normalized.device)
        model, (mean, std) = unwrap(self.trainable_module), self._statistics
        # Random erasing fills in values that are no pixels: attack the nearest image, and carry its change over.
        pixels = (normalized * std + mean).clamp(*self.attack.threat.bounds_on(normalized.device))

        def restore(x: Tensor) -> Tensor:
            return (normalized + (x - pixels) / std).to(normalized.dtype)

        with frozen(model):
            return restore(self.attack.run(lambda x: logits_of(model, restore(x)), pixels, hard(target)))

    def forward(self, input: Tensor, target: Tensor) -> dict[str, Tensor]:
        if self.attack is not None:
            input = self._adversarial(input, target)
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
