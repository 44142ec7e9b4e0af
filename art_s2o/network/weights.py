"""Loading weights as people save them, and telling whether two models have the same."""

import hashlib
from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from art_s2o import store
from art_s2o.network.wrappers import split_normalization

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")


def load_weights(model: nn.Module, path: store.StrPath) -> None:
    """Strictly load a weights file, also from under ``state_dict`` or with the prefixes that wrappers leave."""
    net, weights = split_normalization(model)[0], store.read_state(path)
    if isinstance(weights, Mapping):
        weights = next((weights[key] for key in _CONTAINERS if isinstance(weights.get(key), Mapping)), weights)
    if not (isinstance(weights, Mapping) and weights and all(isinstance(v, Tensor) for v in weights.values())):
        raise ValueError(f"{path} holds no state dict, neither at the top nor under {', '.join(_CONTAINERS)}")
    wanted = net.state_dict()
    while weights.keys() != wanted.keys():
        prefix = next((prefix for prefix in _PREFIXES if all(key.startswith(prefix) for key in weights)), None)
        if prefix is None:
            break
        weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    try:
        net.load_state_dict(dict(weights))
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit this model: {' '.join(str(error).split())[:400]}") from error


def fingerprint(model: nn.Module) -> str:
    """SHA-256 of the weights, the kinds of layer and the normalisation, whatever wraps them."""
    net, mean, std = split_normalization(model)
    digest = hashlib.sha256()
    for module in net.modules():
        if next(module.children(), None) is None:
            digest.update(type(module).__name__.encode())
    for tensor in chain([mean, std], net.parameters(), net.buffers()):
        if tensor.is_floating_point():
            digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()
