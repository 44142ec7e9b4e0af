"""Networks by name. Importing this package registers ours with timm."""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from art_s2o.models.hugging_face import HuggingFace
from art_s2o.models.published import is_hugging_face_name, published
from art_s2o.models.registry import find_architecture
from art_s2o.network import Enlarged, Ensemble, Normalized, count_classes, device_of, frozen, split_normalization
from art_s2o.support.imports import import_extra, import_object
from art_s2o.support.randomness import seeded

__all__ = ["Origin", "create_model", "fitting_shape", "is_timm_name"]

_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


@dataclass(frozen=True)
class Origin:
    """The call that builds a network again: a timm architecture or a ``module:factory``, and its arguments."""

    name: str
    arguments: dict[str, Any]


def is_timm_name(name: str) -> bool:
    if is_hugging_face_name(name):
        return False
    return name.startswith(_TIMM_SOURCES) or (not {":", "+"} & set(name) and find_architecture(name) is None)


def create_model(
    name: str,
    num_classes: int | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    pretrained: bool = False,
    members: int = 1,
    min_side: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **arguments: Any,
) -> nn.Module:
    """Build a classifier that takes raw input.

    Args:
        name: ``preact_resnet18``, ``wrn_DEPTH_WIDTH`` with an optional ``_silu``, ``small_cnn``, ``mlp``, a
            RobNet's name or text, any timm name, a Hugging Face id, or ``module:factory``. A factory is given
            ``num_classes`` if it has such a parameter. Names joined by ``+`` give an ensemble.
        num_classes: The architecture's own default if not given.
        input_shape: The shape of one sample. It sets the channels and size of an architecture that needs them.
        pretrained: Download timm's or Hugging Face's weights.
        min_side: Images of ``input_shape`` with a shorter side than this are enlarged to it inside the model.
        members: Build an ensemble of this many.
        mean: Per-channel input mean, subtracted inside the model. Published models default to their own.
        std: Likewise.
        **arguments: Passed to the architecture.
    """
    if (mean is None) != (std is None):
        raise ValueError("give mean and std together")
    per_channel = input_shape is None or len(input_shape) > 1
    if members < 1:
        raise ValueError(f"members must be 1 or more, not {members}")
    if len(names := ([name] if name.startswith(_TIMM_SOURCES) else name.split("+")) * members) > 1:
        options = {"input_shape": input_shape, "pretrained": pretrained, "min_side": min_side, **arguments}
        nets = [create_model(member.strip(), num_classes, **options) for member in names]
        if mean is None or std is None:
            return Ensemble(nets)
        return Normalized(Ensemble(split_normalization(net)[0] for net in nets), mean, std, per_channel=per_channel)
    side = 0
    if min_side and input_shape is not None and len(input_shape) == 3 and (shorter := min(input_shape[1:])) < min_side:
        side, input_shape = min_side, [input_shape[0], *(length * min_side // shorter for length in input_shape[1:])]
    offered: dict[str, Any] = {"num_classes": num_classes} if num_classes is not None else {}
    if input_shape is not None:
        offered["in_features"] = math.prod(input_shape)
        if len(input_shape) == 3:
            offered |= {"in_chans": input_shape[0], "img_size": max(input_shape[1:])}
    try:
        if is_timm_name(name):
            net = _from_timm(name, pretrained, offered, input_shape, arguments)
        elif is_hugging_face_name(name):
            import_extra("transformers", "transformers")
            net = HuggingFace(
                str(Path(name).resolve()) if Path(name).is_dir() else name, num_classes, pretrained, **arguments
            )
        elif pretrained:
            raise ValueError(
                f"only timm's and Hugging Face's models have pretrained weights; give {name} a weights file"
            )
        else:
            net = _from_factory(name, offered, arguments)
    except TypeError as error:
        raise ValueError(f"cannot build the model {name}: {error}") from error
    if mean is None and (is_timm_name(name) or is_hugging_face_name(name)):
        mean, std = _statistics(net, arguments.get("in_chans", offered.get("in_chans")))
    net = Enlarged(net, side) if side else net
    return net if mean is None or std is None else Normalized(net, mean, std, per_channel=per_channel)


def fitting_shape(model: nn.Module, shape: tuple[int, ...]) -> tuple[int, ...]:
    """``shape``, without its single channel if the model takes samples only so, as a sequence model does."""
    if len(shape) == 3 and shape[0] == 1:
        for candidate in (shape, shape[1:]):
            with suppress(Exception), frozen(model), seeded(0):  # the fault is named when the model is used
                count_classes(model, torch.zeros(3, *candidate, device=device_of(model)))
                return candidate
    return shape


def _from_factory(name: str, offered: dict[str, Any], arguments: dict[str, Any]) -> nn.Module:
    ours = find_architecture(name)
    factory = ours or import_object(name)
    parameters = inspect.signature(factory).parameters
    accepted = set(parameters) if ours else {"num_classes"} & set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        accepted.add("num_classes")
    arguments = {key: value for key, value in offered.items() if key in accepted} | arguments
    net = factory(**arguments)
    if not isinstance(net, nn.Module):
        raise ValueError(f"{name} must return a torch.nn.Module, not {type(net).__name__}")
    if not ours:
        vars(net)["origin"] = Origin(name, arguments)
    return net


def _from_timm(
    name: str, pretrained: bool, offered: dict[str, Any], shape: Sequence[int] | None, arguments: dict[str, Any]
) -> nn.Module:
    name = name.removeprefix("timm/")
    if not name.startswith(_TIMM_SOURCES):
        if not timm.is_model(name):
            raise ValueError(
                f"unknown model {name!r}; use preact_resnet18, wrn_DEPTH_WIDTH, small_cnn, mlp, robnet_large, "
                "a name from timm.list_models() or module:factory"
            )
        if shape is not None and len(shape) == 3 and timm.get_pretrained_cfg_value(name, "fixed_input_size"):
            arguments = {"img_size": tuple(shape[1:])} | arguments
    arguments = {key: offered[key] for key in ("num_classes", "in_chans") if key in offered} | arguments
    if pretrained and not name.startswith(_TIMM_SOURCES) and not timm.is_model_pretrained(name):
        raise ValueError(f"timm has no pretrained weights for {name}; give it a weights file")
    net = timm.create_model(name, pretrained=pretrained, **arguments)
    vars(net)["origin"] = Origin(net.pretrained_cfg["architecture"], arguments | {"num_classes": net.num_classes})
    return net


def _statistics(net: nn.Module, channels: int | None) -> tuple[list[float], list[float]]:
    mean, std = (torch.tensor(values, dtype=torch.float64) for values in published(net)[1:3])
    if channels not in (None, len(mean)):
        mean, std = mean.mean(0, keepdim=True), std.mean(0, keepdim=True)
    return mean.tolist(), std.tolist()
