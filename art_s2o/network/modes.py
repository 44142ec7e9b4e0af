"""Changes to a module's mode that last for one block, even if it raises."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from art_s2o.support import hardware


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def supernets(model: nn.Module) -> list[Any]:
    """The modules whose architecture changes within their ``sampled(seed)`` block, and so cannot be traced."""
    return [module for module in model.modules() if callable(getattr(type(module), "sampled", None))]


def autocast(device: torch.device, enabled: bool = True) -> AbstractContextManager[object]:
    """bfloat16, without the cache of casts, which would keep every point that an attack visits."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if enabled else nullcontext()


@contextmanager
def _restoring_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            if module.training != mode:
                module.training = mode


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Eval mode without weight gradients, and with input gradients even under the caller's ``no_grad``."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with _restoring_modes(model), torch.inference_mode(False), torch.enable_grad():
        try:
            model.eval()
            for parameter in trainable:
                parameter.requires_grad_(False)
            with hardware.differentiable_rnns(model):
                yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)


@contextmanager
def training(model: nn.Module) -> Iterator[None]:
    """Train mode. In a model that is in train mode already, parts that the user set to eval stay so."""
    with _restoring_modes(model), torch.enable_grad():
        if not model.training:
            model.train()
        yield


@contextmanager
def frozen_but_for_batch_statistics(model: nn.Module) -> Iterator[None]:
    """:func:`frozen`, but a BatchNorm that was in train mode goes on using each batch's statistics."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
    with frozen(model), frozen_statistics(model):
        for norm in norms:
            norm.training = True
        yield


@contextmanager
def frozen_statistics(model: nn.Module) -> Iterator[None]:
    """BatchNorm in train mode uses each batch's statistics but leaves its running ones alone."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.track_running_stats]
    try:
        for norm in norms:
            norm.track_running_stats = False
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
