"""Telling whether two models are the same: by their weights, by the steps that they take, and by what they answer."""

import hashlib
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from art_s2o.network.intercept import Call, Intercept
from art_s2o.network.modes import device_of, frozen
from art_s2o.network.wrappers import fed, logits_of, split_normalization
from art_s2o.support.randomness import seeded
from art_s2o.threat import Bounds

_WITNESSED_CLASSES = 10


def spelled_out(value: object, depth: int = 4) -> str:
    """A plain value as text that is the same in every process; of anything else, only its name."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_quantized or value.is_meta):
        value = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, list | tuple) and depth:
        return f"[{', '.join(spelled_out(part, depth - 1) for part in value)}]"
    if isinstance(value, dict):
        return spelled_out(list(value.items()), depth)
    plain = value is None or isinstance(value, int | float | str | np.generic | slice | torch.dtype)
    return str(value) if plain else getattr(value, "__qualname__", type(value).__name__)


def fingerprint(model: nn.Module) -> str:
    """SHA-256 of the weights, the kinds of layer, the normalisation and ART's defences, whatever wraps them."""
    net, mean, std = split_normalization(model)
    digest = hashlib.sha256()
    for module in net.modules():
        if next(module.children(), None) is None:
            digest.update(type(module).__name__.encode())
        if hasattr(type(module), "defence_settings"):
            digest.update(spelled_out(module.defence_settings).encode())
    for tensor in chain([mean, std], net.parameters(), net.buffers()):
        if tensor.is_floating_point():
            digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()


class _Steps(Intercept):
    def __init__(self) -> None:
        self.steps: list[str] = []

    def handle(self, call: Call) -> object:
        given = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, int | float | str)]
        self.steps.append(spelled_out([call.name, given]))
        return call.run()


def noise_like(model: nn.Module, shape: Sequence[int], bounds: Bounds, count: int = 2) -> Tensor:
    """Samples within the bounds that are always the same."""
    low, high = (np.array(bound, np.float32) for bound in bounds)
    share = np.random.RandomState(0).random_sample((count, *shape))  # this generator's stream never changes
    bottom = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
    top = np.where(np.isfinite(high), high, bottom + 2)
    return torch.from_numpy((bottom + share * (top - bottom)).astype(np.float32)).to(device_of(model))


def _constants(module: nn.Module) -> dict[str, object]:
    """Its own attributes, and the buffers that :func:`fingerprint` leaves out."""
    whole = {name: buffer for name, buffer in module.named_buffers(recurse=False) if not buffer.is_floating_point()}
    return {name: value for name, value in vars(module).items() if not name.startswith("_")} | whole


def code_fingerprint(model: nn.Module, shape: Sequence[int], bounds: Bounds) -> str:
    """SHA-256 of each module's settings, and of the operations of one pass with their constants.

    It differs wherever in doubt, as between releases of torch, so it is for telling apart and not for matching.
    """
    settings, x = [(type(module), _constants(module)) for module in model.modules()], noise_like(model, shape, bounds)
    with frozen(model), seeded(0), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        model(fed(model, x))  # which fills any caches
        x = fed(model, x)
        with _Steps() as taken:
            model(x)
    return hashlib.sha256(spelled_out([taken.steps, settings], 8).encode()).hexdigest()


def witness(model: nn.Module, shape: Sequence[int], bounds: Bounds) -> list[list[float]]:
    """Some logits on two fixed samples of noise. Code can change where weights do not."""
    with frozen(model), seeded(0), torch.no_grad():
        logits = logits_of(model, noise_like(model, shape, bounds))
    return logits[:, :_WITNESSED_CLASSES].float().nan_to_num(0, 0, 0).tolist()


def agree(first: ArrayLike, second: ArrayLike) -> bool:
    """Equal up to the rounding of another device."""
    first, second = (torch.as_tensor(values).nan_to_num(0, 0, 0) for values in (first, second))
    return first.shape == second.shape and bool((first - second).abs().max() <= 1e-3 * second.abs().max() + 1e-6)
