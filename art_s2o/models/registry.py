"""Our architectures by name, for us and for timm."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from art_s2o.models.preact_resnet import PreActResNet18
from art_s2o.models.small import MLP, SmallCNN
from art_s2o.models.wide_resnet import WideResNet

TIMM_NAMES = {PreActResNet18: "preact_resnet18", WideResNet: "wrn", SmallCNN: "small_cnn"}
_CLASSES = {name: architecture for architecture, name in TIMM_NAMES.items()} | {"mlp": MLP}
_COMMON = [f"wrn_{size}{suffix}" for size in ("16_4", "28_10", "34_10", "34_20", "70_16") for suffix in ("", "_silu")]


def find_architecture(name: str) -> Callable[..., nn.Module] | None:
    if match := re.fullmatch(r"(?:wrn|wideresnet)[-_](\d+)[-_](\d+(?:\.\d+)?)(?:[-_](relu|silu))?", name.lower()):
        width = float(match[2]) if "." in match[2] else int(match[2])
        return partial(WideResNet, depth=int(match[1]), width=width, activation=match[3] or "relu")
    return _CLASSES.get(name)


def _register(name: str) -> None:
    def entry(pretrained: bool = False, **arguments: Any) -> nn.Module:
        if name != "small_cnn":
            arguments.pop("img_size", None)
        return build_model_with_cfg(find_architecture(name), name, pretrained, **arguments)

    entry.__name__ = name
    register_model(entry)


_CONFIG = {"input_size": (3, 32, 32), "mean": (0.0,) * 3, "std": (1.0,) * 3, "crop_pct": 1.0, "num_classes": 10}
_NAMES = [*TIMM_NAMES.values(), *_COMMON]
default_cfgs = generate_default_cfgs(dict.fromkeys(_NAMES, _CONFIG))  # timm looks this name up in our module
for _name in _NAMES:
    _register(_name)
