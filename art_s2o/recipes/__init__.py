"""Recipes: YAML files of :class:`art_s2o.settings.Recipe` fields. ``base`` names a recipe, file or run."""

import json
from pathlib import Path
from typing import Any

from art_s2o.recipes.merging import merge
from art_s2o.recipes.reading import MAX_BYTES, read_yaml
from art_s2o.settings import Recipe, Search

__all__ = ["load_recipe", "load_search", "names", "read_yaml"]

MAX_BASES = 16
_FOLDER = Path(__file__).parent


def names(searches: bool = False) -> list[str]:
    """The recipes for training, or those for the architecture search."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml") if path.stem.startswith("search-") == searches)


def _of_run(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())["recipe"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged") from None


def _fields(source: str, folder: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    shipped = [*names(), *names(searches=True)]
    path = (_FOLDER / f"{source}.yaml" if source in shipped else folder / source).resolve()
    if (path / "run.json").is_file():
        return _of_run(path / "run.json")
    if not path.is_file():
        raise ValueError(f"{source} is neither a file nor a run, nor one of the recipes {', '.join(shipped)}")
    if path in seen:
        raise ValueError(f"{path} is its own base")
    if len(seen) > MAX_BASES:
        raise ValueError(f"{seen[0]} rests on more than {MAX_BASES} bases")
    with path.open("rb") as file:
        fields = read_yaml(file.read(MAX_BYTES + 1), str(path))
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold lines of the form `name: value`")
    fields = {str(key).replace("-", "_"): value for key, value in fields.items()}
    base = fields.pop("base", None)
    return fields if base is None else merge(_fields(str(base), path.parent, (*seen, path)), fields)


def load_recipe(source: str, **changes: Any) -> Recipe:
    """Read a recipe by name, from a file or from a run, with ``changes`` on top."""
    return Recipe.parse(merge(_fields(str(source), Path()), changes))


def load_search(source: str, **changes: Any) -> Search:
    """Likewise, for the architecture search."""
    return Search.parse(merge(_fields(str(source), Path()), changes))
