"""Recipes: YAML files of :class:`art_s2o.recipes.settings.Recipe` fields. ``base`` names a recipe, file or run."""

import json
from functools import reduce
from pathlib import Path
from typing import Any

from art_s2o.recipes.merging import Fields, is_run, merge
from art_s2o.recipes.resuming import Kind, flat
from art_s2o.recipes.settings import Provenance, Recipe, SearchRecipe
from art_s2o.support import migrations
from art_s2o.support.reading import MAX_BYTES, read_yaml

MAX_BASES = 16
_FOLDER = Path(__file__).parent


def names(searches: bool = False) -> list[str]:
    """The recipes for training, or those for the architecture search."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml") if path.stem.startswith("search-") == searches)


def summary(name: str) -> str:
    """The first sentence of a shipped recipe's comment."""
    return (
        (_FOLDER / f"{name}.yaml")
        .read_text("utf-8")
        .removeprefix("# ")
        .partition("\n")[0]
        .partition(". ")[0]
        .rstrip(".")
    )


def read_fields(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        fields = read_yaml(file.read(MAX_BYTES + 1), str(path))
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold lines of the form `name: value`")
    return {str(key).replace("-", "_"): value for key, value in fields.items()}


def _layers(source: str, folder: Path, seen: tuple[Path, ...] = ()) -> list[tuple[str | None, Fields]]:
    """The fields of ``source`` and of its bases, the deepest first, each with its name if it is a shipped recipe."""
    shipped = [*names(), *names(searches=True)]
    path = (_FOLDER / f"{source}.yaml" if source in shipped else folder / source).resolve()
    if is_run(path):
        try:
            return [(None, migrations.settings(json.loads((path / "run.json").read_bytes())["recipe"]))]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path / 'run.json'} is damaged") from None
    if not path.is_file():
        raise ValueError(f"{source} is neither a file nor a run, nor one of the recipes {', '.join(shipped)}")
    if path in seen:
        raise ValueError(f"{path} is its own base")
    if len(seen) > MAX_BASES:
        raise ValueError(f"{seen[0]} rests on more than {MAX_BASES} bases")
    fields = read_fields(path)
    below = [] if (base := fields.pop("base", None)) is None else _layers(str(base), path.parent, (*seen, path))
    return [*below, (source if source in shipped else None, fields)]


def _load(kind: type[Kind], source: str, changes: Fields) -> Kind:
    layers = [*_layers(str(source), Path()), (None, changes)]
    recipe = kind.parse(reduce(merge, [fields for _, fields in layers]))
    given = {key for name, fields in layers if name is None for key in flat(fields)}
    untouched = {key: value for key, value in flat(recipe.model_dump()).items() if key not in given}
    recipe._provenance = Provenance(next((name for name, _ in layers[::-1] if name), None), untouched)
    return recipe


def load_recipe(source: str, **changes: object) -> Recipe:
    """The checked settings of a run, to pass to :func:`art_s2o.runs.train.train`.

    Args:
        source: A shipped recipe's name, a YAML file or a run folder.
        **changes: Settings that replace its own, by the names of the command's flags. What depends on one follows it.
    """
    return _load(Recipe, source, changes)


def from_fields(fields: Fields) -> Recipe:
    """As :func:`load_recipe` would give it of a file with these fields."""
    own = {name: value for name, value in fields.items() if name != "base"}
    return load_recipe(fields["base"], **own) if fields.get("base") else Recipe.parse(own)


def load_search(source: str, **changes: object) -> SearchRecipe:
    """The checked settings for :func:`art_s2o.search.search`. The arguments are those of :func:`load_recipe`."""
    return _load(SearchRecipe, source, changes)
