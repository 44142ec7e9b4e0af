"""The zoo entry: a Python file that builds the model without art_s2o, and the weights that RobustBench loads into it."""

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
from art_s2o.export.source import Source
from art_s2o.imports import import_object
from art_s2o.models import Origin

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


def entry_source(source: Source, origin: Origin | None, name: str, dataset: str, preprocessing: str | None) -> str:
    if origin is None:
        # Our architectures import torch alone, so their modules can be carried whole.
        module = inspect.getsource(sys.modules[type(source.net).__module__])
        imports, builder, arguments = (
            module.split('"""\n', 1)[1].rstrip(),
            type(source.net).__name__,
            _call(vars(source.net)["arguments"]),
        )
    elif ":" in origin.name:
        import_object(origin.name)
        module, _, builder = origin.name.partition(":")
        imports, builder, arguments = f"from {module} import {builder} as build", "build", _call(origin.arguments)
    else:
        imports, builder, arguments = "import timm", "timm.create_model", f"{origin.name!r}, {_call(origin.arguments)}"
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
