"""The model under evaluation: frozen, with a quick path for attacks and a count of their passes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from art_s2o.adapters.classifier import Model, as_module
from art_s2o.evaluation.verdict import own_logits
from art_s2o.network import Forward, Prepared, count_classes, device_of, frozen
from art_s2o.support import hardware
from art_s2o.support.hardware import DeviceLike


class Subject:
    def __init__(self, model: nn.Module, device: torch.device, prepare: bool) -> None:
        self.model, self.device, self._prepare = model, device, prepare
        self.forward_passes = self.backward_passes = 0

    def meet(self, x: Tensor) -> None:
        """Check the model against the first samples."""
        self._example = x[:3].clone(memory_format=torch.contiguous_format)
        self.num_classes = count_classes(self.model, self._example)

    @cached_property
    def prepared(self) -> Prepared:
        return Prepared(self.model, self._example, channels_last=self._prepare, fold=self._prepare, exact=True)

    def counted(self, forward: Forward) -> Forward:
        def count_backward(gradient: Tensor) -> None:
            self.backward_passes += len(gradient)

        def run(x: Tensor) -> Tensor:
            logits = forward(x)
            self.forward_passes += len(x)
            if logits.requires_grad:
                logits.register_hook(count_backward)
            return logits

        return run

    @property
    def quick(self) -> Forward:
        return self.counted(self.prepared)

    def logits(self, x: Tensor) -> Tensor:
        """The user's own model on plain input: the only source of verdicts."""
        self.forward_passes += len(x)
        return own_logits(self.model, x)


@contextmanager
def examined(model: Model, device: DeviceLike, prepare: bool = True, float32: bool = False) -> Iterator[Subject]:
    """The model itself where it is on ``device``, and in ``float32`` if that is asked for; else a copy that is."""
    with torch.inference_mode(False):
        module = as_module(model)
        place = device_of(module) if device is None else hardware.choose_device(device)
        hardware.use(place)
        tensors, float32 = [*module.parameters(), *module.buffers()], float32 or not hardware.describe(place).float64
        cast = float32 and any(t.is_floating_point() and t.dtype != torch.float32 for t in tensors)
        if cast or any(t.device != place or t.is_inference() for t in tensors):
            module = copy.deepcopy(module).to(place, torch.float32 if cast else None)
        with frozen(module), hardware.exact_float32(place):
            yield Subject(module, place, prepare)
