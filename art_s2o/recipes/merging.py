"""Changing a recipe: what is not touched stays, and what depends on a change follows it or is refused."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from art_s2o.recipes.settings import SearchRecipe

Fields = Mapping[str, Any]

_ONE_STEP, _WITH_BETA = {"fast", "nfgsm", "fgsm", "paired"}, {"trades", "mart", "paired"}


def is_run(folder: str | PathLike[str]) -> bool:
    return (Path(folder) / "run.json").is_file()


def _value(fields: Fields, name: str) -> Any:
    """As it is meant, so that 8/255 equals its number and a default equals its absence."""
    return getattr(SearchRecipe.parse({name: fields[name]} if name in fields else {}), name)


def merge(base: Fields, changes: Fields) -> Fields:
    merged = {**base, **changes}

    def changed(*names: str) -> bool:
        return any(name in changes and _value(base, name) != _value(changes, name) for name in names)

    def inherited(name: str) -> bool:
        return name not in changes and base.get(name) is not None

    def reset(*names: str) -> None:
        for name in filter(inherited, names):
            merged.pop(name, None)

    before, method = (_value(fields, "method").lower() for fields in (base, merged))
    for name in filter(changed, ("norm", "bounds")):
        if inherited("eps"):
            raise ValueError(f"the recipe's eps={base['eps']} is for {name} {_value(base, name)}; give eps too")
    if changed("norm", "max_iter") or (before != method and {before, method} & _ONE_STEP):
        reset("eps_step")
    elif changed("eps") and inherited("eps_step") and _value(base, "eps") and _value(changes, "eps") is not None:
        old, new = (_value(fields, "eps") for fields in (base, changes))
        if isinstance(old, float) and isinstance(new, float):
            merged["eps_step"] = _value(base, "eps_step") * new / old
        else:
            reset("eps_step")
    if before != method:
        reset("method_args")
    if before != method and method not in _WITH_BETA:
        reset("beta")
    if changed("form"):  # the two forms' strengths are on different scales, but off stays off
        reset("laplace", "layers", *(["alpha"] if base.get("alpha") else []))
    if changed("model"):
        reset("model_args", "layers")
    for name, owner in (("laplace", "form"), ("model_args", "model"), ("method_args", "method")):
        if name in changes and not changed(owner):
            merged[name] = _value(base, name) | _value(changes, name)
    start = Path(_value(changes, "init_weights") or "").expanduser()
    from_run = changed("init_weights") and (is_run(start) or is_run(start.parent))
    if from_run or (changed("pretrained", "model") and _value(merged, "pretrained")):
        reset("mean", "std")  # these belong to the weights
    if changed("extra_data") and base.get("extra_data"):
        reset("extra_generated")
    return merged
