"""Recipes: YAML files of :class:`art_s2o.settings.Recipe` fields. ``base`` names a recipe or file to start from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from art_s2o.settings import Recipe, Search

_FOLDER = Path(__file__).parent


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value).replace("-", "_") for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{twice[0]} is set twice")
        return super().construct_mapping(node, deep)


def names(searches: bool = False) -> list[str]:
    """The recipes for training, or those for the architecture search."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml") if path.stem.startswith("search-") == searches)


def _fields(source: str, folder: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    shipped = [*names(), *names(searches=True)]
    path = (_FOLDER / f"{source}.yaml" if source in shipped else folder / source).resolve()
    if not path.is_file():
        raise ValueError(f"{source} is neither a file nor one of the recipes {', '.join(shipped)}")
    if path in seen:
        raise ValueError(f"{path} is its own base")
    try:
        fields = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold lines of the form `name: value`")
    fields = {str(key).replace("-", "_"): value for key, value in fields.items()}
    base = fields.pop("base", None)
    return fields if base is None else _merge(_fields(str(base), path.parent, (*seen, path)), fields)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**base, **changes}
    if merged.get("model") != base.get("model") and "model_args" not in changes:
        merged.pop("model_args", None)
    if merged.get("eps_step") is not None and {"eps", "norm", "max_iter"} & set(changes) and "eps_step" not in changes:
        del merged["eps_step"]  # it was chosen for another attack
    if merged.get("alpha") and merged.get("form", "laplace") != base.get("form", "laplace") and "alpha" not in changes:
        del merged["alpha"]  # the two forms' strengths are on different scales
    return merged


def load_recipe(source: str, **changes: Any) -> Recipe:
    """Read a recipe by name or from a file, with ``changes`` on top."""
    return Recipe.parse(_merge(_fields(str(source), Path()), changes))


def load_search(source: str, **changes: Any) -> Search:
    """Likewise, for the architecture search."""
    return Search.parse(_merge(_fields(str(source), Path()), changes))
