"""What an export needs to know of the model it is given, and the proof that a copy equals it."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.adapters.classifier import Classifier, Defended, as_module, is_a
from art_s2o.models import Origin
from art_s2o.network import Enlarged, Ensemble, count_classes, logits_of, split_normalization
from art_s2o.support.randomness import seeded
from art_s2o.threat import Bounds


def check_name(value: str, what: str) -> str:
    """Names become file names, so they must not lead anywhere."""
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", value)):
        raise ValueError(
            f"{what} may hold only ASCII letters, digits, '_', '-' and '.', as in Doe2027Example; got {value!r}"
        )
    return value


@dataclass
class Original:
    """A float32 CPU copy of the model, the bare network in it, and the normalisation that takes [0, 1] to it."""

    model: nn.Module
    net: nn.Module
    mean: Tensor
    std: Tensor
    shape: tuple[int, ...]
    span: tuple[float, float]

    @classmethod
    def of(cls, model: Classifier, shape: Sequence[int] | None, bounds: Bounds | None = None) -> "Original":
        """``bounds`` is the model's own input range, which the export maps [0, 1] to."""
        if is_a(model, "art", "PyTorchClassifier"):
            shape, bounds = model.input_shape, bounds if model.clip_values is None else model.clip_values
        low, high = (
            (0.0, 1.0)
            if bounds is None
            else (float(torch.as_tensor(bounds[0]).min()), float(torch.as_tensor(bounds[1]).max()))
        )
        low, high = (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)
        if not high - low < torch.inf:
            raise ValueError("an export takes input in [0, 1], and this model's input range is unbounded")
        module = copy.deepcopy(as_module(model)).to("cpu", torch.float32).eval()
        net, mean, std = split_normalization(module)
        if isinstance(net, Defended):
            raise ValueError(
                f"the defence {type(net.defence).__name__} needs ART; move it into the model's forward to export it"
            )
        if shape is None:
            shape = _declared_shape(net)
        return cls(module, net, (mean - low) / (high - low), std / (high - low), tuple(shape), (low, high))

    def origin(self, factory: str | Callable[..., nn.Module] | None, arguments: dict[str, Any] | None) -> Origin | None:
        """How to build the bare network; None for an architecture of ours or an ensemble."""
        if factory is not None:
            name = factory if isinstance(factory, str) else f"{factory.__module__}:{factory.__qualname__}"
            if ":" not in name or name.startswith("__main__:"):
                raise ValueError(
                    f"the factory must be importable as module:name, and {name!r} is not; move it into a module"
                )
            return Origin(name, arguments or {})
        origin = origin_of(self.net, self.shape)
        return origin and Origin(origin.name, origin.arguments | (arguments or {}))

    def probe(self) -> Tensor:
        """Noise and smooth images in [0, 1], all exact in 8 bits."""
        with seeded(0):
            noise, level = torch.rand(2, *self.shape), torch.rand(2, self.shape[0], *[1] * (len(self.shape) - 1))
        return (torch.cat([noise, 0.8 * level + 0.2 * noise]) * 255).round() / 255

    def _own_units(self, x: Tensor) -> Tensor:
        return self.span[0] + x * (self.span[1] - self.span[0])

    def logits(self, x: Tensor) -> Tensor:
        """Of input in [0, 1]."""
        return logits_of(self.model, self._own_units(x))

    @property
    def num_classes(self) -> int:
        return count_classes(self.model, self._own_units(self.probe()))

    @torch.no_grad()
    def prove(self, logits: Tensor) -> None:
        """Raise unless ``logits``, from the export on :meth:`probe`, are the model's own."""
        own = self.logits(self.probe())
        if not own.isfinite().all():
            raise ValueError("the model's logits are not finite; nothing was written")
        if logits.shape != own.shape or not (logits - own).abs().max() <= 1e-4 * own.abs().max():
            gap = f"by up to {(logits - own).abs().max():.3g}" if logits.shape == own.shape else "in shape"
            raise ValueError(
                f"loaded back, the export's logits differ from the model's {gap}; nothing was written. The model is "
                "random, or has arguments or changes that the export does not know: pass model_args or factory"
            )


def origin_of(net: nn.Module, shape: tuple[int, ...]) -> Origin | None:
    """How to build ``net``, as far as it tells; None for an architecture of ours."""
    if isinstance(net, Ensemble | Enlarged) or type(net).__module__.startswith("art_s2o.models."):
        return None
    origin = vars(net).get("origin")
    if origin is None and (config := getattr(net, "pretrained_cfg", None)) and "architecture" in config:
        origin = Origin(config["architecture"], {"num_classes": net.num_classes})
        if shape[0] != config["input_size"][0]:
            origin.arguments["in_chans"] = shape[0]
        if config.get("fixed_input_size") and shape[1:] != tuple(config["input_size"][1:]):
            origin.arguments["img_size"] = shape[1:]
    if origin is None:
        raise ValueError(
            f"to export your own {type(net).__name__}, name the function that builds it: factory='module:name'"
        )
    return origin


def _declared_shape(net: nn.Module) -> tuple[int, ...]:
    if isinstance(net, Ensemble):
        return _declared_shape(split_normalization(net.members[0])[0])
    if (arguments := getattr(net, "arguments", None)) and "in_features" in arguments:
        return (arguments["in_features"],)
    if arguments:
        return arguments["in_chans"], *[arguments.get("img_size", 32)] * 2
    if config := getattr(net, "pretrained_cfg", None):
        size = getattr(getattr(net, "patch_embed", None), "img_size", None) or config["input_size"][1:]
        first = next((module for module in net.modules() if isinstance(module, nn.Conv2d)), None)
        return (config["input_size"][0] if first is None else first.in_channels), *size
    raise ValueError("the shape of a sample is unknown; pass input_shape")
