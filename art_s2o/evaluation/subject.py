"""The model under evaluation: frozen, in float32, with a quick path for attacks and a count of their passes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o import distributed, hardware
from art_s2o.adapters.classifier import as_module
from art_s2o.network import Forward, Prepared, as_logits, count_classes, device_of, frozen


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

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """The user's own model on plain input: the only source of verdicts."""
        self.forward_passes += len(x)
        return as_logits(self.model(x.clone(memory_format=torch.contiguous_format))).float()


@contextmanager
def examined(model: Any, device: str | torch.device | None, prepare: bool = True) -> Iterator[Subject]:
    """The model itself where it is in float32 on ``device``; else a copy that is."""
    with torch.inference_mode(False):
        module = as_module(model)
        place = device_of(module) if device is None else distributed.choose_device(device)
        distributed.use(place)
        tensors = [*module.parameters(), *module.buffers()]
        if any(
            t.device != place or t.is_inference() or (t.is_floating_point() and t.dtype != torch.float32)
            for t in tensors
        ):
            module = copy.deepcopy(module).to(place, torch.float32)
        with frozen(module), hardware.exact_float32(place):
            yield Subject(module, place, prepare)
