"""The training loop as an ART ``Trainer``."""

import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from art.defences.trainer import Trainer
from art.estimators.classification import PyTorchClassifier
from numpy.typing import ArrayLike
from torch import nn

from art_s2o.adapters.attacks import adapt, declared
from art_s2o.adapters.classifier import as_loader, as_module, bounds_of, move_classifier, predict
from art_s2o.data.arrays import as_inputs
from art_s2o.data.batches import Batches, LoadedBatches, ShuffledBatches
from art_s2o.data.samples import Samples, collect
from art_s2o.network import unwrap
from art_s2o.support import group, launch
from art_s2o.threat import Bounds, Eps, NormLike, ThreatModel, find_norm, largest_radius
from art_s2o.training import Callback, Loop, Plugin
from art_s2o.training.loop import Epoch
from art_s2o.training.monitors import monitors
from art_s2o.training.objectives import TRADES, Method, create_objective
from art_s2o.training.schedule import Scheduler
from art_s2o.training.settings import Training


def _same(first: Eps, second: Eps) -> bool:
    return len({str(ThreatModel(eps, bounds=(-np.inf, np.inf))) for eps in (first, second)}) == 1


class AdversarialTrainerS2O(Trainer):
    """Adversarial training with S²O (Jin et al., 2022), as an ART ``Trainer``. It changes the classifier in place.

    Optimiser, loss, preprocessing and ``clip_values`` are the classifier's.

    Args:
        attack: An attack of ART, torchattacks or ours, which supplies eps and the norm. TRADES reads only the
            settings of a plain PGD, and keeps its own KL objective.
        eps: The radius, in the units of the bounds; an array of radii; or a union, whose norms take turns. Required
            without an attack.
        eps_step: The attack's step size; it follows from ``eps`` and ``max_iter`` if not given.
        max_iter: The attack's steps; 10 if not given.
        norm: Linf if not given.
        method: pgd, trades, mart, avmixup, fast, nfgsm, fgsm, paired, clean, or an objective of your own.
        form: The form of S²O, ``"laplace"`` or ``"soft-label"``.
        alpha: S²O's strength, not a step size. 0 turns it off.
        awp: Adversarial weight perturbation (Wu et al., 2020).
        seed: Seed of everything random; it follows from torch's global state if not given.
        bounds: The valid input range, for a classifier without ``clip_values``.
        mask: 1 where the input may change: one for all samples, or one for each training sample. Validation then
            allows whatever any of them does.
        plugins: Subclasses of :class:`art_s2o.training.Plugin`, not yet built.
        **settings: The plug-ins' settings, and any other of the loop's. ``art-s2o train --help`` describes them.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        attack: object = None,
        *,
        eps: Eps | None = None,
        eps_step: ArrayLike | None = None,
        max_iter: int | None = None,
        norm: NormLike | None = None,
        method: Method = "pgd",
        form: str = "laplace",
        alpha: float | None = None,
        awp: bool = False,
        seed: int | None = None,
        bounds: Bounds | None = None,
        mask: ArrayLike | None = None,
        plugins: Sequence[str | type[Plugin]] | type[Plugin] = (),
        **settings: Any,
    ) -> None:
        if not isinstance(classifier, PyTorchClassifier):
            raise ValueError(f"the classifier must be an ART PyTorchClassifier, not {type(classifier).__name__}")
        if classifier.optimizer is None:
            raise ValueError("the classifier has no optimizer; pass one to PyTorchClassifier")
        super().__init__(classifier)
        bounds, objective = (
            bounds_of(classifier, bounds),
            create_objective(method, settings.get("beta"), settings.get("method_args")),
        )
        if attack is not None:
            if eps_step is not None or max_iter is not None:
                raise ValueError("the attack has its own step size and count; leave eps_step and max_iter out")
            own = declared(attack, bounds)
            if eps is not None and own.eps is not None and not _same(eps, own.eps):
                raise ValueError(f"eps={eps} contradicts the attack's {own.eps}; leave it out")
            mask = own.mask if mask is None else mask
            if norm is not None and own.norm is not None and find_norm(norm).name != find_norm(own.norm).name:
                raise ValueError(f"norm={norm} contradicts the attack's {find_norm(own.norm).name}; leave it out")
            eps, norm = own.eps if eps is None else eps, own.norm if norm is None else norm
        if eps is None:
            raise ValueError("eps is required, in the units of the input, such as eps=8/255 for images in [0, 1]")
        self.threat = ThreatModel(eps, "Linf" if norm is None else norm, bounds, mask)
        adapted = None if attack is None else adapt(attack, self.threat)
        if attack is not None and isinstance(objective, TRADES) and own.steps:
            adapted, max_iter, eps_step = None, own.steps, own.step_size
        eps_step = None if eps_step is None else largest_radius(eps_step, "eps_step")
        given = {"eps_step": eps_step, "max_iter": max_iter, "form": form, "alpha": alpha, "awp": awp, "seed": seed}
        settings["plugins"] = list(map(str, plugins := [plugins] if isinstance(plugins, str | type) else plugins))
        self.settings = Training.parse(settings | {name: value for name, value in given.items() if value is not None})
        self._device, self._group = classifier.device, group.WORLD
        if launch.launched():
            self._device, self._group = group.join(self._device.type)
            move_classifier(classifier, self._device)
        if isinstance(classifier.model, nn.DataParallel) and len(classifier.model.device_ids) != 1:
            warnings.warn(
                f"nn.DataParallel is left out, and training runs on {self._device} alone; "
                "start the script with torchrun to use several GPUs",
                stacklevel=2,
            )
        task = as_module(classifier).to(self._device), classifier.optimizer, self.threat, self.settings
        self._loop = Loop(*task, classifier.nb_classes, objective, classifier.loss, adapted, plugins, self._group)

    @property
    def history(self) -> list[Epoch]:
        """One record per epoch, over all calls of ``fit``."""
        return self._loop.progress.history

    @property
    def shortcuts(self) -> str | None:
        """One line that says which shortcuts the last update took, and why it left any."""
        return self._loop.shortcuts

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        validation_data: object = None,
        batch_size: int = 128,
        nb_epochs: int = 20,
        scheduler: Scheduler = None,
        *,
        callbacks: Sequence[Callback] = (),
        restore_best: bool = False,
        verbose: bool = True,
        crop: int = 0,
        flip: bool = False,
    ) -> None:
        """Train on arrays. Labels are indices or one-hot.

        Args:
            validation_data: A pair of arrays, or a loader, for robust validation.
            scheduler: One of torch's, stepped every epoch, or one of timm's.
            callbacks: Each gets every epoch's record, and stops training by returning True.
            restore_best: End on the weights that validated best, and not on the last. Do not use it with a test set.
            crop: Padding of a random crop of NCHW images.
            flip: Mirror half of the images.
        """
        samples = Samples(x, y, self.classifier.nb_classes)
        batches = ShuffledBatches(
            samples, batch_size, self.threat, self._device, crop=crop, flip=flip, group=self._group
        )
        self._fit(batches, nb_epochs, validation_data, scheduler, callbacks, restore_best, verbose)

    def fit_generator(
        self,
        generator: object,
        nb_epochs: int = 20,
        scheduler: Scheduler = None,
        *,
        validation_data: object = None,
        callbacks: Sequence[Callback] = (),
        restore_best: bool = False,
        verbose: bool = True,
    ) -> None:
        """Train on an ART ``DataGenerator`` or a ``DataLoader``. The other arguments are those of :meth:`fit`."""
        batches = LoadedBatches(
            as_loader(generator), self.threat, self._device, self.classifier.nb_classes, self._group
        )
        self._fit(batches, nb_epochs, validation_data, scheduler, callbacks, restore_best, verbose)

    def _fit(
        self,
        batches: Batches,
        epochs: int,
        validation_data: object,
        scheduler: Scheduler,
        callbacks: Sequence[Callback],
        restore_best: bool,
        verbose: bool,
    ) -> None:
        if epochs < 1:
            raise ValueError(f"nb_epochs must be 1 or more, not {epochs}")
        if restore_best and validation_data is None:
            raise ValueError("restore_best needs validation_data to choose by")
        validation = None
        if validation_data is not None:
            validation = collect(validation_data, self.classifier.nb_classes, self.settings.validation_size)
        loop = self._loop
        loop.restart(self.classifier.optimizer, scheduler)
        inner = unwrap(self.classifier.model)
        for wrapper in takewhile(lambda module: module is not inner, loop.model.modules()):
            wrapper.training = inner.training  # ART switches modes behind the back of the preprocessing
        last, watching = len(self.history) + epochs, monitors(loop, self.settings, validation)
        loop.fit(batches, last, scheduler=scheduler, monitors=watching, callbacks=callbacks, show_progress=verbose)
        if restore_best and loop.progress.best_weights is not None:
            loop.model.load_state_dict(loop.progress.best_weights)
        elif loop.result is not loop.model:
            loop.model.load_state_dict(loop.result.state_dict())

    def predict(self, x: ArrayLike, **kwargs: Any) -> np.ndarray:
        """The logits of ``x``, one row per sample: the classifier's ``predict``, on input converted as in ``fit``."""
        return predict(self.classifier, as_inputs(x, self.threat).cpu().numpy(), **kwargs)
