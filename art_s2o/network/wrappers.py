"""Getting from a user's module to the network inside it, and from its output to logits."""

import copy
from collections.abc import Callable, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from art_s2o.network.portable import Normalized
from art_s2o.support import hardware

Forward = Callable[[Tensor], Tensor]

_HOLDERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "AveragedModel": "module",
    "ModelEmaV2": "module",
    "ModelEmaV3": "module",
}


def unwrap(model: nn.Module) -> nn.Module:
    """Look through compiled, distributed and averaged wrappers."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module or an ART PyTorchClassifier, not {type(model).__name__}")
    while holder := _HOLDERS.get(type(model).__name__):
        model = getattr(model, holder)
    return model


def split_normalization(model: nn.Module) -> tuple[nn.Module, Tensor, Tensor]:
    """The bare network, and the one mean and std that all :class:`Normalized` around it amount to."""
    model, mean, std = unwrap(model), torch.zeros(()), torch.ones(())
    while isinstance(model, Normalized):
        mean, std = mean + std * model.mean.cpu(), std * model.std.cpu()
        model = unwrap(model.net)
    return model, mean, std


def twin(model: nn.Module, swaps: Mapping[nn.Module, nn.Module] | None = None) -> nn.Module:
    """A copy of ``model`` that shares its tensors, with each module in ``swaps`` replaced by its stand-in."""
    kept: dict[int, object] = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, kept | {id(module): stand_in for module, stand_in in (swaps or {}).items()})


def as_logits(output: object) -> Tensor:
    if isinstance(output, Tensor):
        return output
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"the model returns a {type(output).__name__}, and it is unclear which part holds the logits. "
            "Wrap it in a module whose forward returns just the logits"
        )
    return logits


def fed(model: Forward, x: Tensor) -> Tensor:
    """A copy of ``x``, since a model may change its input in place, in the dtype of the model's weights."""
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return x.to(next((weight.dtype for weight in weights if weight.is_floating_point()), x.dtype), copy=True)


def logits_of(model: Forward, x: Tensor) -> Tensor:
    return as_logits(model(fed(model, x)))


@torch.no_grad()
def count_classes(model: Forward, x: Tensor) -> int:
    """Run the model, which must be in eval mode, on a few samples and check that it gives one row of logits each."""
    x = x[:3].contiguous()
    try:
        logits = logits_of(model, x)
    except (RuntimeError, AssertionError) as error:
        if hardware.out_of_memory(error):
            raise
        hint = " Channels seem to come last: transpose to NCHW." if x.ndim == 4 and x.shape[-1] in (1, 3) else ""
        raise ValueError(f"the model cannot take samples of shape {tuple(x.shape[1:])}.{hint} ({error})") from error
    if logits.shape in ((len(x),), (len(x), 1)):
        raise ValueError(
            "the model returns one logit z per sample, and one per class is needed. "
            "Return torch.cat([torch.zeros_like(z), z], dim=1) for z of shape (N, 1)"
        )
    if logits.ndim != 2 or len(logits) != len(x):
        raise ValueError(f"the model returns shape {tuple(logits.shape)} for {len(x)} samples, not (samples, classes)")
    return logits.shape[1]
