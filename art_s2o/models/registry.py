"""Our architectures by name, for us and for timm."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from art_s2o.models.lean_resnet import LeanResNet
from art_s2o.models.preact_resnet import PreActResNet18
from art_s2o.models.robnet import RobNet, Supernet
from art_s2o.models.small import MLP, SmallCNN
from art_s2o.models.wide_resnet import WideResNet

TIMM_NAMES = {
    PreActResNet18: "preact_resnet18",
    WideResNet: "wrn",
    SmallCNN: "small_cnn",
    LeanResNet: "lean_resnet",
    RobNet: "robnet",
}
_CLASSES = {name: architecture for architecture, name in TIMM_NAMES.items()} | {"mlp": MLP}
_COMMON = [f"wrn_{size}{suffix}" for size in ("16_4", "28_10", "34_10", "34_20", "70_16") for suffix in ("", "_silu")]
_FREE_CELLS = """
    32332311233031 30121022013230 33311310202203 23211221230012 33102221210213
    32333123021313 33322132122212 13331333131320 33333113210213 23103323133330
    32300030120123 13133223231320 33221023312201 13331131133122 13333101223223
    33033101203133 33133232222233 23133130330201 32333332303133 33113310020113
"""
_ROBNETS = {
    "robnet_large": "robnet_36_20_33333131231113",
    "robnet_large_v2": "robnet_64_33_33333131231113",
    "robnet_free": "robnet_36_20_" + "-".join(_FREE_CELLS.split()),
}
MODELS = {
    "small_cnn": "Four convolutions, for a CPU",
    "lean_resnet": "The most robustness per FLOP",
    "mlp": "Two dense layers, for tables",
    "preact_resnet18": "The usual CIFAR network",
    "wrn_DEPTH_WIDTH[_silu]": "A WideResNet, such as wrn_28_10",
    ", ".join(_ROBNETS): "RobNets; art-s2o search finds more",
    "a timm name": "Such as resnet18.a1_in1k",
    "a Hugging Face id": "Such as microsoft/resnet-50, or a folder of save_pretrained",
    "module:factory": "Your own function or class",
    "A+B": "An ensemble",
}


def _robnet(name: str) -> Callable[..., nn.Module]:
    match = re.fullmatch(r"robnet_(\d+)_(\d+)(?:_s(\d+))?_(supernet|[\d-]+)", _ROBNETS.get(name, name))
    if match is None:
        raise ValueError(
            f"unknown RobNet {name!r}; use {', '.join(_ROBNETS)} or robnet_WIDTH_DEPTH_CODE. Small and medium were "
            "never published: they are budgets of art-s2o search"
        )
    size: dict[str, Any] = {"width": int(match[1]), "depth": int(match[2]), "stride": int(match[3] or 1)}
    return partial(Supernet, **size) if match[4] == "supernet" else partial(RobNet, codes=match[4].split("-"), **size)


def find_architecture(name: str) -> Callable[..., nn.Module] | None:
    if name.startswith("robnet_") and ":" not in name:
        return _robnet(name)
    if match := re.fullmatch(r"(?:wrn|wideresnet)[-_](\d+)[-_](\d+(?:\.\d+)?)(?:[-_](relu|silu))?", name.lower()):
        width = float(match[2]) if "." in match[2] else int(match[2])
        return partial(WideResNet, depth=int(match[1]), width=width, activation=match[3] or "relu")
    return _CLASSES.get(name)


def _register(name: str) -> None:
    def entry(pretrained: bool = False, **arguments: Any) -> nn.Module:
        if name not in ("small_cnn", "lean_resnet"):
            arguments.pop("img_size", None)
        return build_model_with_cfg(find_architecture(name), name, pretrained, **arguments)

    entry.__name__ = name
    register_model(entry)


_CONFIG = {"input_size": (3, 32, 32), "mean": (0.0,) * 3, "std": (1.0,) * 3, "crop_pct": 1.0, "num_classes": 10}
_NAMES = [*TIMM_NAMES.values(), *_COMMON, *_ROBNETS]
default_cfgs = generate_default_cfgs(dict.fromkeys(_NAMES, _CONFIG))  # timm looks this name up in our module
for _name in _NAMES:
    _register(_name)
