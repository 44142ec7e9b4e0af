"""Our attacks as ART sees them."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier
from numpy.typing import ArrayLike

from art_s2o.adapters.classifier import as_module, bounds_of
from art_s2o.attacks import PGD
from art_s2o.data.arrays import as_labels, as_tensor
from art_s2o.network import frozen, logits_of
from art_s2o.threat import Bounds, Eps, NormLike


class EvasionAttackS2O(EvasionAttack):
    """An ART ``EvasionAttack`` that runs one of ours on the classifier, behind its preprocessing.

    Args:
        attack: ``PGD``, ``FGSM``, ``BIM``, ``MIFGSM`` or ``MarginPGD`` of :mod:`art_s2o.attacks`, not yet built.
        eps: The radius, in the units of ``clip_values``; an array of radii; or a union.
        **options: Its further arguments, such as ``mask``. The bounds are the classifier's ``clip_values``.
    """

    attack_params: ClassVar = [*EvasionAttack.attack_params, "eps", "norm", "targeted", "batch_size"]
    _estimator_requirements = (PyTorchClassifier,)

    def __init__(
        self,
        estimator: PyTorchClassifier,
        attack: Callable[..., PGD] = PGD,
        *,
        eps: Eps,
        norm: NormLike = np.inf,
        targeted: bool = False,
        batch_size: int = 256,
        bounds: Bounds | None = None,
        **options: Any,
    ) -> None:
        super().__init__(estimator=estimator)
        self.eps, self.norm, self.targeted, self.batch_size = eps, norm, targeted, batch_size
        self._build, self._options = attack, {"bounds": bounds_of(estimator, bounds), **options}
        self._check_params()

    def _check_params(self) -> None:
        """ART calls this after ``set_params``."""
        self._run = self._build(self.eps, norm=self.norm, targeted=self.targeted, **self._options)

    def generate(
        self, x: np.ndarray, y: np.ndarray | None = None, mask: ArrayLike | None = None, **kwargs: object
    ) -> np.ndarray:
        """Examples like ``x``. Without ``y``, an untargeted attack leaves the model's own answers, as ART's do."""
        if kwargs:
            raise ValueError(f"generate does not support {min(kwargs)!r}")
        if y is None and self.targeted:
            raise ValueError("a targeted attack needs the target labels y")
        model, parts = as_module(self.estimator), []
        labels = None if y is None else as_labels(y, self.estimator.nb_classes, len(x))
        threat = self._run.threat.with_mask(mask)
        threat.check_rows(as_tensor(x[:1]), len(x))
        for start in range(0, len(x), self.batch_size):
            batch = as_tensor(x[start : start + self.batch_size]).to(self.estimator.device, torch.float32)
            with frozen(model):
                own = logits_of(model, batch).argmax(1) if labels is None else labels[start : start + len(batch)]
            masks = threat.at(slice(start, start + len(batch)), batch).mask
            moves = masks is None or masks.any()
            parts.append((self._run(model, batch, own, masks) if moves else batch).cpu())
        return torch.cat(parts).numpy()
