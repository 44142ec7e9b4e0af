"""The zoo entry: a Python file that builds the model without art_s2o, and the weights that go into it."""

import ast
import pprint
import re
import runpy
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from torch import Tensor, nn

from art_s2o.export.original import Original, origin_of
from art_s2o.models import Origin
from art_s2o.network import Enlarged, Ensemble, Normalized, unwrap
from art_s2o.support import store
from art_s2o.support.imports import import_object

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


def _call(arguments: Mapping[str, object]) -> str:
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


def _module_of(kind: type) -> str:
    """The file that defines one of our networks, without its docstring. It has to stand on its own."""
    package, _, name = kind.__module__.rpartition(".")
    text = resources.files(package).joinpath(f"{name}.py").read_text("utf-8")
    if re.search(r"^\s*(from|import) (art_s2o|\.)", text, re.MULTILINE):
        raise RuntimeError(f"{kind.__module__} imports from art_s2o, so an export cannot carry it")
    return "\n".join(text.splitlines()[ast.parse(text).body[0].end_lineno :])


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
            self.parts[_module_of(Ensemble)] = None
            return "Ensemble", f"[{', '.join(map(self._member, net.members))}]"
        self.parts[_module_of(type(net))] = None
        if isinstance(net, Enlarged):
            return "Enlarged", f"{self._member(net.net)}, {net.side}"
        return type(net).__name__, _call(vars(net)["arguments"])

    def _member(self, member: nn.Module) -> str:
        if isinstance(member := unwrap(member), Normalized):
            statistics = {"mean": member.mean.tolist(), "std": member.std.tolist(), "per_channel": False}
            return f"Normalized({self._member(member.net)}, {_call(statistics)})"
        return "{}({})".format(*self.call(member, origin_of(member, self.shape)))


def entry_source(original: Original, origin: Origin | None, name: str, dataset: str, preprocessing: str | None) -> str:
    carried = _Carried(original.shape)
    builder, arguments = carried.call(original.net, origin)
    imports = "\n\n\n".join(part.strip() for part in carried.parts)
    if attribute := _attribute(origin, dataset):
        base, construct = "torch.nn.Module", f"super().__init__()\n        self.{attribute} = {builder}({arguments})"
        forward = (
            f"output = self.{attribute}({_NORMALIZED})\n"
            '        return output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)'
        )
    else:
        base, construct, forward = builder, f"super().__init__({arguments})", f"return super().forward({_NORMALIZED})"
    mean, std = (pprint.pformat(tensor.tolist(), width=110, compact=True) for tensor in (original.mean, original.std))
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


def zoo_weights(original: Original, origin: Origin | None, dataset: str) -> dict[str, Tensor]:
    """The weights under keys that come out right after RobustBench's cuts."""
    weights = {}
    for key, value in store.plain_tensors(original.net.state_dict()).items():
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
