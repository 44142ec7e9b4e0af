"""Getting from a user's module to the network inside it, and from its output to logits."""

import copy
from collections.abc import Callable, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from art_s2o.network.intercept import Call, Intercept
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


def as_output(output: object) -> Tensor:
    if isinstance(output, Tensor):
        return output
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"the model returns a {type(output).__name__}, and it is unclear which part holds the logits. "
            "Wrap it in a module whose forward returns just the logits"
        )
    return logits


def as_logits(output: object) -> Tensor:
    """One logit for each class. A binary model's single logit z stands for (0, z)."""
    logits = as_output(output)
    return (
        nn.functional.pad(logits.reshape(-1, 1), (1, 0)) if logits.ndim and logits.shape[1:] in ((), (1,)) else logits
    )


class _LastStep(Intercept):
    name = ""

    def handle(self, call: Call) -> object:
        result = call.run()
        if isinstance(result, Tensor) and call.name not in (
            "squeeze",
            "view",
            "reshape",
            "flatten",
            "__getitem__",
            "to",
            "float",
        ):
            self.name = call.name
        return result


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
        logits = as_logits(output := as_output(model(fed(model, x))))
    except (RuntimeError, AssertionError) as error:
        if hardware.out_of_memory(error):
            raise
        hint = " Channels seem to come last: transpose to NCHW." if x.ndim == 4 and x.shape[-1] in (1, 3) else ""
        raise ValueError(f"the model cannot take samples of shape {tuple(x.shape[1:])}.{hint} ({error})") from error
    if logits is not output:
        with torch.compiler.set_stance("force_eager"), _LastStep() as last:
            model(fed(model, x))
        if "sigmoid" in last.name or not output.is_floating_point():
            raise ValueError("the model returns one probability or label per sample; return the logit before it")
    if logits.ndim != 2 or len(logits) != len(x):
        raise ValueError(f"the model returns shape {tuple(logits.shape)} for {len(x)} samples, not (samples, classes)")
    return logits.shape[1]
