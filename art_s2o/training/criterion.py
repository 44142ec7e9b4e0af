"""The user's loss, made to take index and soft targets and label smoothing alike."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from art_s2o.data.arrays import soft


class Criterion:
    """Cross-entropy and NLL keep their class weights; any other loss is given one-hot rows, as ART gives it."""

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor] | None, smoothing: float) -> None:
        self.loss = nn.CrossEntropyLoss() if loss is None else loss
        self.smoothing = smoothing
        self._likelihood = isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss)
        self._takes_indices = self._likelihood or isinstance(self.loss, nn.MultiMarginLoss)
        self._weight: Tensor | None = getattr(self.loss, "weight", None) if self._likelihood else None
        self._sums = getattr(self.loss, "reduction", "mean") == "sum"

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        if self._takes_indices and target.ndim == 1 and not self.smoothing:
            return self.loss(logits, target).mean()
        target = (1 - self.smoothing) * soft(target, logits.shape[1]) + self.smoothing / logits.shape[1]
        if self._likelihood:
            own_smoothing = getattr(self.loss, "label_smoothing", 0.0)
            total = functional.cross_entropy(
                logits, target, self._weight, reduction="sum", label_smoothing=own_smoothing
            )
            if self._sums:
                return total
            return total / (len(target) if self._weight is None else (target * self._weight).sum())
        if self._takes_indices:
            raise ValueError(f"{type(self.loss).__name__} cannot take soft targets; use CrossEntropyLoss")
        return self.loss(logits, target).mean()

    def reduce(self, values: Tensor, y: Tensor) -> Tensor:
        """Per-sample terms of an objective, weighted and reduced like the loss itself."""
        if self._weight is None:
            return values.sum() if self._sums else values.mean()
        weights = self._weight[y]
        return (values * weights).sum() / (1 if self._sums else weights.sum())
