"""The zoo entry: a Python file that builds the model without art_s2o, and the weights that go into it."""

import ast
import inspect
import pprint
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from art_s2o import store
from art_s2o.export.source import Source, origin_of
from art_s2o.imports import import_object
from art_s2o.models import Origin
from art_s2o.network import Ensemble, Normalized, unwrap

_HEADER = '''"""Entry for RobustBench's model zoo. The model takes input in [0, 1] and returns logits.

Add ENTRY to the dictionary in robustbench/model_zoo/ for this data set and threat model, under NAME.
"""

import torch
'''

_BODY = """

class Model({base}):
    def __init__(self):
        {construct}
        self.register_buffer("input_mean", torch.tensor(MEAN), persistent=False)
        self.register_buffer("input_std", torch.tensor(STD), persistent=False)

    def forward(self, x):
        {forward}


NAME = {name!r}
MEAN = {mean}
STD = {std}
ENTRY = {{"model": Model, "gdrive_id": ""{preprocessing}}}  # gdrive_id: the uploaded weights' id on Google Drive
"""

_WRAPPER_IMPORTS = """import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn"""

_NORMALIZED = "(x - self.input_mean) / self.input_std"


def _call(arguments: Mapping[str, Any]) -> str:
    """Keyword arguments as source. Only literals pass, so no text can become code."""
    for key, value in arguments.items():
        try:
            literal = key.isidentifier() and ast.literal_eval(repr(value)) == value
        except (ValueError, SyntaxError):
            literal = False
        if not literal:
            raise ValueError(f"the model's argument {key}={value!r} is no plain value; build it inside a factory")
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


def _attribute(origin: Origin | None, dataset: str) -> str | None:
    """Where the entry holds the network. On ImageNet, RobustBench puts ``model.`` before every key."""
    return "model" if dataset == "imagenet" else None if origin is None else "net"


class _Carried:
    """The imports and the source that an entry needs, gathered while its constructor call is written."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.parts = shape, dict[str, None]()

    def call(self, net: nn.Module, origin: Origin | None) -> tuple[str, str]:
        """What builds ``net``, and its arguments."""
        if origin is not None and ":" in origin.name:
            import_object(origin.name)
            module, _, builder = origin.name.partition(":")
            alias = f"build_{len(self.parts) or ''}".rstrip("_")
            self.parts[f"from {module} import {builder} as {alias}"] = None
            return alias, _call(origin.arguments)
        if origin is not None:
            self.parts["import timm"] = None
            return "timm.create_model", f"{origin.name!r}, {_call(origin.arguments)}"
        if isinstance(net, Ensemble):
            self.parts |= dict.fromkeys([_WRAPPER_IMPORTS, inspect.getsource(Ensemble)])
            return "Ensemble", f"[{', '.join(map(self._member, net.members))}]"
        # Our architectures import torch alone, so their modules can be carried whole.
        self.parts[inspect.getsource(sys.modules[type(net).__module__]).split('"""\n', 1)[1]] = None
        return type(net).__name__, _call(vars(net)["arguments"])

    def _member(self, member: nn.Module) -> str:
        if isinstance(member := unwrap(member), Normalized):
            self.parts[inspect.getsource(Normalized)] = None
            statistics = {"mean": member.mean.tolist(), "std": member.std.tolist(), "per_channel": False}
            return f"Normalized({self._member(member.net)}, {_call(statistics)})"
        return "{}({})".format(*self.call(member, origin_of(member, self.shape)))


def entry_source(source: Source, origin: Origin | None, name: str, dataset: str, preprocessing: str | None) -> str:
    carried = _Carried(source.shape)
    builder, arguments = carried.call(source.net, origin)
    imports = "\n\n\n".join(part.strip() for part in carried.parts)
    if attribute := _attribute(origin, dataset):
        base, construct = "torch.nn.Module", f"super().__init__()\n        self.{attribute} = {builder}({arguments})"
        forward = (
            f"output = self.{attribute}({_NORMALIZED})\n"
            '        return output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)'
        )
    else:
        base, construct, forward = builder, f"super().__init__({arguments})", f"return super().forward({_NORMALIZED})"
    mean, std = (pprint.pformat(tensor.tolist(), width=110, compact=True) for tensor in (source.mean, source.std))
    extra = f', "preprocessing": {preprocessing!r}' if dataset == "imagenet" else ""
    body = _BODY.format(
        base=base, construct=construct, forward=forward, name=name, mean=mean, std=std, preprocessing=extra
    )
    return _HEADER + imports + "\n" + body


def _as_robustbench_reads(key: str) -> str:
    """RobustBench cuts the length of each of these from the front of any key that contains it anywhere."""
    for marker in ("module.", "model."):
        key = key[len(marker) :] if marker in key else key
    return key


def zoo_weights(source: Source, origin: Origin | None, dataset: str) -> dict[str, Tensor]:
    """The weights under keys that come out right after RobustBench's cuts."""
    weights = {}
    for key, value in store.plain_tensors(source.net.state_dict()).items():
        key = ("net." if _attribute(origin, dataset) == "net" else "") + key.replace("_orig_mod.", "")
        weights["".join(marker for marker in ("module.", "model.") if marker in key) + key] = value
    return weights


def load_entry(entry: Path, weights: Path, dataset: str) -> nn.Module:
    """Build and load the model as ``robustbench.load_model`` would."""
    model = runpy.run_path(str(entry))["ENTRY"]["model"]()
    prefix = "model." if dataset == "imagenet" else ""
    model.load_state_dict(
        {prefix + _as_robustbench_reads(key): value for key, value in store.read_state(weights).items()}
    )
    return model.eval()
