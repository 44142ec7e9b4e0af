"""An ART ``PyTorchClassifier`` as a module that takes raw input, and its data generators as loaders."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from art_s2o.data.arrays import as_tensor
from art_s2o.data.batches import Loader
from art_s2o.network import Normalized, as_logits, fed, frozen, unwrap
from art_s2o.threat import Bounds, as_floats

Classifier = Any  # ART's PyTorchClassifier, which is slow to import and has no type information
Model = nn.Module | Classifier


def is_a(value: object, package: str, name: str) -> bool:
    """``isinstance`` for a peer's class, without importing the peer."""
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


class Defended(nn.Module):
    """One of ART's defences before or after ``net``. ``apply_fit`` holds in train mode.

    One that works on NumPy arrays passes gradients straight through, as ART's own estimate does.
    """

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
        defence = self.defence
        if not (defence.apply_fit if self.training else defence.apply_predict):
            return self.net(x)
        if is_a(defence, "art", "PreprocessorPyTorch"):
            return self.net(defence.forward(x.contiguous(), None)[0])
        if is_a(defence, "art", "Postprocessor"):  # ART applies these to predictions, and never in training
            output = self.net(x)
            return output if self.training else _on_arrays(defence, as_logits(output))
        return self.net(_on_arrays(lambda array: defence(array)[0], x) + (x - x.detach()))


def _on_arrays(function: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
    result = function(x.detach().float().contiguous().cpu().numpy().copy())
    if result.shape != x.shape:
        raise ValueError(f"a defence turns an array of shape {tuple(x.shape)} into one of {result.shape}; remove it")
    return as_tensor(result).to(x)


def _normalized(net: nn.Module, operation: Any, shape: tuple[int, ...]) -> nn.Module:
    mean, std = np.broadcast_arrays(operation.mean, operation.std)
    if (mean == 0).all() and (std == 1).all():
        return net
    if mean.ndim == 1 and len(mean) not in (1, shape[-1]):  # ART's rule: the last axis if it fits, else the channels
        mean, std = (vector.reshape(-1, *[1] * (len(shape) - 1)) for vector in (mean, std))
    return Normalized(net, mean, std, per_channel=False)


def classifier_module(classifier: Classifier) -> nn.Module:
    """The classifier's own module, between its preprocessing and its postprocessing."""
    model = unwrap(classifier.model)
    for operation in (*(classifier.postprocessing_defences or ()), *reversed(classifier.preprocessing_operations)):
        scales = any(is_a(operation, "art", f"StandardisationMeanStd{kind}") for kind in ("", "PyTorch"))
        if scales and operation.apply_fit and operation.apply_predict:
            wrapper = _normalized(model, operation, tuple(classifier.input_shape))
        else:
            wrapper = Defended(model, operation)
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


def predict(classifier: Classifier, x: np.ndarray, **options: object) -> np.ndarray:
    """ART's own, also for a model of another dtype, that changes its input, or that returns a dictionary."""
    model = classifier._model
    feeding = model.register_forward_pre_hook(lambda _, inputs: fed(model, *inputs))
    with frozen(model), feeding, model.register_forward_hook(lambda _, __, outputs: [as_logits(outputs[-1]).float()]):
        return classifier.predict(x, **options)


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
