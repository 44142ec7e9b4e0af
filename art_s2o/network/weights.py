"""Loading weights from the files that training code saves."""

import argparse
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.network.portable import Enlarged, Normalized
from art_s2o.network.wrappers import split_normalization
from art_s2o.support import store
from art_s2o.support.store import Weights

Statistics = tuple[Tensor, Tensor]

_USUAL = re.compile(r"((state_dict|model_state_dict|model_state|model|net|network|weights|module)\.)*")
_STATISTICS = [re.compile(rf"(.*[._])?(?<!running_)({names})", re.IGNORECASE) for names in ("means?|mu", "stds?|sigma")]
_COUNTERS = ("num_batches_tracked", "n_averaged")
_DEEPEST = 4


def weights_file(path: store.StrPath) -> tuple[Path, str | None]:
    """The file, and the copy of the network that ``FILE#KEY`` names in it."""
    name, mark, key = str(path).rpartition("#")
    return (Path(name), key) if mark and not Path(path).exists() else (Path(path), None)


def _leaves(saved: Mapping[str, object], holder: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each value with its whole dotted name, and that of the dictionary which holds it."""
    for key, value in saved.items():
        name = f"{holder}{key}".replace("_orig_mod.", "")
        value = vars(value) if isinstance(value, argparse.Namespace) else value
        if not isinstance(value, Mapping) or name.endswith("_extra_state"):
            yield holder, name, value
        elif name.count(".") < _DEEPEST:
            yield from _leaves(value, f"{name}.")


def _copies(values: Mapping[str, Any], wanted: Weights, path: Path) -> dict[str, Weights]:
    """Each prefix under which the whole network stands."""
    needed = [key for key in wanted if not key.endswith(_COUNTERS)]
    prefixes = [name.removesuffix(needed[0]) for name in values if f".{name}".endswith(f".{needed[0]}")]
    found = {prefix: {key: values[prefix + key] for key in wanted if prefix + key in values} for prefix in prefixes}
    copies = {prefix: weights for prefix, weights in found.items() if all(key in weights for key in needed)}
    if not any(isinstance(value, Tensor) for value in values.values()):
        raise ValueError(f"{path} holds no state dict")
    if not copies:
        nearest = max(found.values(), key=len, default={})
        missing = [key for key in needed if key not in nearest]
        raise ValueError(
            f"{path} does not fit this model: it lacks {len(missing)} of its {len(needed)} tensors, such as "
            f"{missing[0]}, and has names like {next(k for k, v in values.items() if isinstance(v, Tensor))}"
        )
    return copies


def _same(first: Weights, second: Weights) -> bool:
    return all(torch.equal(value, second[key]) for key, value in first.items() if not key.endswith(_COUNTERS))


def _choose(copies: dict[str, Weights], key: str | None, path: Path) -> str:
    names = ", ".join(f"{path.name}#{prefix.rstrip('.')}" for prefix in copies)
    named = [prefix for prefix in copies if key is None or prefix.startswith(f"{key}.") or prefix == key]
    for prefixes in (named, [prefix for prefix in named if _USUAL.fullmatch(prefix.removeprefix(f"{key}."))]):
        if prefixes and all(_same(copies[prefixes[0]], copies[other]) for other in prefixes[1:]):
            if key is None and prefixes != named:
                warnings.warn(f"{path} has several networks, {names}; {prefixes[0]}* is loaded", stacklevel=3)
            return prefixes[0]
    raise ValueError(f"it is unclear which network in {path} is meant; write one of {names}")


def _alike(first: Statistics, second: Statistics) -> bool:
    pairs = [(a.flatten(), b.flatten()) for a, b in zip(first, second, strict=True)]
    return all((len(a) == len(b) or 1 in (len(a), len(b))) and torch.allclose(a, b, atol=1e-6) for a, b in pairs)


def _normaliser(rest: Mapping[str, object], path: store.StrPath) -> tuple[Statistics | None, list[str]]:
    """The input's mean and std among what is no part of the network, and the names that they have."""
    means, stds = ({m[1] or "": m[0] for m in map(kind.fullmatch, rest) if m} for kind in _STATISTICS)
    pairs = [(name, stds[stem]) for stem, name in means.items() if stem in stds]
    try:
        found = [(torch.as_tensor(rest[mean]).float(), torch.as_tensor(rest[std]).float()) for mean, std in pairs]
        clear = all(part.squeeze().ndim <= 1 for pair in found for part in pair)
    except (TypeError, ValueError, RuntimeError):
        clear = False
    if not (clear and all(_alike(found[0], other) for other in found)):
        raise ValueError(
            f"{path} has {' and '.join(map('/'.join, pairs))}, which do not amount to one mean and std per channel. "
            "Load it into a model of your own that has these parts"
        )
    return (found[0] if pairs else None), [name for pair in pairs for name in pair]


def _normalises_itself(net: nn.Module, statistics: Statistics, path: store.StrPath) -> bool:
    """Many networks keep a mean and std as attributes that are not saved. Twice would be as wrong as never."""
    own = {
        f"{place}.{name}": value
        for place, module in net.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if isinstance(value, Tensor | list | tuple)
    }
    found = _normaliser(own, "the model")[0]
    if found is not None and not _alike(found, statistics):
        raise ValueError(f"{path} has another mean and std than those inside the model; build it with the file's")
    return found is not None


def _read(net: nn.Module, source: store.StrPath) -> tuple[Weights, Statistics | None]:
    path, key = weights_file(source)
    saved = store.read_state(path)
    leaves = list(_leaves(saved)) if isinstance(saved, Mapping) else []
    values, holders = {name: value for _, name, value in leaves}, {name: holder for holder, name, _ in leaves}
    own = net.state_dict()
    keys = {name.replace("_orig_mod.", ""): name for name in own}
    if not own:
        return saved, None
    copies = _copies(values, {plain: own[name] for plain, name in keys.items()}, path)
    prefix = _choose(copies, key, path)
    used = {start + name for start, weights in copies.items() for name in weights}
    rest = {name: value for name, value in values.items() if name not in used}
    statistics, names = _normaliser({k: v for k, v in rest.items() if isinstance(v, Tensor | list | tuple)}, path)
    holder = holders[prefix + next(iter(copies[prefix]))]
    beside = [name for name, value in rest.items() if holders[name] == holder and isinstance(value, Tensor)]
    if unknown := [name for name in beside if name not in names and not name.endswith(_COUNTERS)]:
        raise ValueError(f"{path} does not fit this model, which has no place for {', '.join(unknown[:3])}")
    return {keys[name]: value for name, value in copies[prefix].items()}, statistics


def load_weights(model: nn.Module, path: store.StrPath, *, adopt: bool = False) -> nn.Module:
    """Strictly load the network in a file, under whatever keys and prefixes it stands, and give the model.

    Args:
        path: The file. Where it has several networks, ``FILE#KEY`` names one.
        adopt: Put a normaliser in the file before the network, in the model that is given back. Without this, it
            must be the one that ``model`` has.
    """
    net, mean, std = split_normalization(model)
    inner = net.net if isinstance(net, Enlarged) else net
    weights, statistics = _read(inner, path)
    if statistics is not None and not _alike(statistics, (mean, std)) and not _normalises_itself(net, statistics, path):
        mean, std = (part.flatten() for part in statistics)
        if not adopt:
            raise ValueError(
                f"{path} normalises its input with mean {mean.numpy()} and std {std.numpy()}, and this model does not. "
                "Give it these (mean and std, or art_s2o.network.Normalized)"
            )
        warnings.warn(f"the input is normalised as {path} says: mean {mean.numpy()}, std {std.numpy()}", stacklevel=2)
        model = Normalized(net, mean, std).train(model.training)
    try:
        inner.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit this model: {' '.join(str(error).split())[:400]}") from error
    return model
