"""Whether a command is the one that began a stored run or search, and which settings it then goes on with."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from art_s2o.recipes.settings import Recipe, SearchRecipe

Kind = TypeVar("Kind", bound=Recipe)

_PLACES = ("data", "extra_data")  # data may move; their content is compared elsewhere
# A run stores what it made of a missing value.
_WORKED_OUT = ("alpha", "amp", "compile", "mean", "std", "laplace", "batch_size", "lr")


def flat(fields: Mapping[str, object]) -> dict[str, object]:
    """With ``model_args.width`` and the like in place of the dictionaries."""
    nested = {name: value for name, value in fields.items() if isinstance(value, dict)}
    inner = {f"{name}.{key}": value for name, part in nested.items() for key, value in part.items()}
    return {name: value for name, value in fields.items() if name not in nested} | inner


def continued(asked: Kind, stored: Kind, base: str | None, finished: bool, folder: Path, cure: str) -> Kind:
    """The ``stored`` settings, with the data where ``asked`` has them. ``base`` is their shipped recipe.

    What the user gave, by a flag or in a file, must match. Unfinished work keeps all else, even where a default or a
    shipped recipe has changed since. For finished work everything must match, lest it be taken for other work.
    """
    new, old, origin = flat(asked.model_dump()), flat(stored.model_dump()), asked._provenance
    free = set() if finished else {key for key in new | old if origin.untouched.get(key) == new.get(key)}
    free -= {key for key in new if key not in origin.untouched}
    open_ended = (*_WORKED_OUT, *(stored.model_extra or ()))
    moved = {key: new[key] for key in _PLACES if key not in free and new[key] and old[key]}
    differences = {
        key: f"{key}={old.get(key)!r} and not {new.get(key)!r}"
        for key in new | old
        if new.get(key) != old.get(key) and key not in moved
        if new.get(key) is not None or key.partition(".")[0] not in open_ended
    }
    if differences and base and origin.base not in (None, base):
        differences = {"": f"the recipe {base} and not {origin.base}"}
    kind = "search" if isinstance(asked, SearchRecipe) else "run"
    for key in differences:
        if key not in free:
            raise ValueError(f"{folder} holds a different {kind}, with {differences[key]}; {cure}")
    if differences:
        warnings.warn(f"{folder} goes on with its stored settings: {'; '.join(differences.values())}", stacklevel=2)
    return stored.model_copy(update=moved)
