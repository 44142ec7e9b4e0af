"""An ART ``PyTorchClassifier`` as a module that takes raw input, and its data generators as loaders."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from art_s2o.data.batches import Loader
from art_s2o.network import Normalized, unwrap
from art_s2o.threat import Bounds, as_floats

Classifier = Any  # ART's PyTorchClassifier, which is slow to import and has no type information
Model = nn.Module | Classifier


def is_a(value: object, package: str, name: str) -> bool:
    """``isinstance`` for a peer's class, without importing the peer."""
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


class Defended(nn.Module):
    """One of ART's PyTorch preprocessing defences before ``net``. ``apply_fit`` holds in train mode."""

    def __init__(self, net: nn.Module, defence: Any) -> None:
        super().__init__()
        self.net, self.defence = net, defence

    @property
    def defence_settings(self) -> dict[str, object]:
        """What enters the model's fingerprint."""
        own = {name: value for name, value in sorted(vars(self.defence).items()) if "device" not in name}
        return {"defence": type(self.defence).__name__} | own

    def extra_repr(self) -> str:
        return str(self.defence_settings)

    def forward(self, x: Tensor) -> object:
        if self.defence.apply_fit if self.training else self.defence.apply_predict:
            x = self.defence.forward(x.contiguous(), None)[0]
        return self.net(x)


def _normalized(net: nn.Module, operation: Any, shape: tuple[int, ...]) -> nn.Module:
    mean, std = np.broadcast_arrays(operation.mean, operation.std)
    if (mean == 0).all() and (std == 1).all():
        return net
    if mean.ndim == 1 and len(mean) not in (1, shape[-1]):  # ART's rule: the last axis if it fits, else the channels
        mean, std = (vector.reshape(-1, *[1] * (len(shape) - 1)) for vector in (mean, std))
    return Normalized(net, mean, std, per_channel=False)


def classifier_module(classifier: Classifier) -> nn.Module:
    """The classifier's own module, behind its preprocessing."""
    if classifier.postprocessing_defences:
        name = type(classifier.postprocessing_defences[0]).__name__
        raise ValueError(f"the postprocessing defence {name} cannot be differentiated through; remove it")
    model = unwrap(classifier.model)
    for operation in reversed(classifier.preprocessing_operations):
        scales = any(is_a(operation, "art", f"StandardisationMeanStd{kind}") for kind in ("", "PyTorch"))
        if scales and operation.apply_fit and operation.apply_predict:
            wrapper = _normalized(model, operation, tuple(classifier.input_shape))
        elif is_a(operation, "art", "PreprocessorPyTorch"):
            wrapper = Defended(model, operation)
        else:
            raise ValueError(
                f"the defence {type(operation).__name__} works on NumPy arrays and cannot be differentiated through. "
                "Use its PyTorch version, move it into the model's forward, or remove it"
            )
        if wrapper is not model:
            wrapper.training = model.training
            model = wrapper.to(classifier.device)
    return model


def move_classifier(classifier: Classifier, device: torch.device) -> None:
    """Move the model and all that ART keeps beside it. ART picks its device once, and has no way to change it."""
    classifier._model.to(device)
    if isinstance(classifier.loss, nn.Module):
        classifier.loss.to(device)
    if classifier.optimizer is not None and classifier.optimizer.state:
        classifier.optimizer.load_state_dict(classifier.optimizer.state_dict())  # its state follows the parameters
    for part in (classifier, *classifier.preprocessing_operations):
        if hasattr(part, "_device"):
            part._device = device


def as_module(model: Model) -> nn.Module:
    return classifier_module(model) if is_a(model, "art", "PyTorchClassifier") else unwrap(model)


def bounds_of(model: Classifier, bounds: Bounds | None) -> Bounds:
    """A classifier's ``clip_values``; else ``bounds``, which for a plain module default to [0, 1]."""
    if not is_a(model, "art", "PyTorchClassifier"):
        return (0, 1) if bounds is None else bounds
    if model.clip_values is None:
        if bounds is None:
            raise ValueError(
                "the classifier has no clip_values, so the valid input range is unknown. "
                "Set them, or pass bounds, such as (0, 1) or (-np.inf, np.inf)"
            )
        return bounds
    if bounds is not None and not all(map(np.allclose, map(as_floats, bounds), model.clip_values)):
        raise ValueError(f"bounds={bounds} contradict the classifier's clip_values {model.clip_values}; leave them out")
    return model.clip_values


def _length(value: object) -> int | None:
    try:
        return len(value)  # type: ignore[arg-type]
    except TypeError:  # a loader over a stream has the method, and no length
        return None


def as_loader(generator: Any) -> Loader:
    """From an ART generator or any iterable of batches."""
    if is_a(generator, "art", "DataGenerator"):
        if not isinstance(generator.iterator, DataLoader):
            if generator.size is None:
                raise ValueError("the generator has no size, so the length of an epoch is unknown; give it one")
            batches = generator.size / generator.batch_size
            count = max(1, math.floor(batches)) if getattr(generator, "drop_remainder", False) else math.ceil(batches)
            return Loader(lambda: (generator.get_batch() for _ in range(count)), count, generator.size)
        generator = generator.iterator
    if not isinstance(generator, Iterable):
        raise ValueError(f"expected an ART DataGenerator or a DataLoader, not {type(generator).__name__}")
    samples = _length(getattr(generator, "dataset", None))
    return Loader(lambda: generator, _length(generator), samples, getattr(generator, "sampler", None))
