"""A recipe's threat model, in which a table's columns go by their names."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from art_s2o.recipes.settings import Recipe
from art_s2o.threat import ThreatModel, find_norm, names_norm


def _by_column(values: Mapping[Any, Any], columns: Sequence[str] | None, others: object, what: str) -> list[Any]:
    named = {unicodedata.normalize("NFC", str(name)).strip(): value for name, value in values.items()}
    for name in (name for name in named if name not in (columns or ())):
        known = f"the features are {', '.join(columns[:40])}" if columns else "the data are no table"
        raise ValueError(f"{what} names the unknown column {name!r}: {known}")
    return [named.get(name, others) for name in columns or ()]


def _is_union(names: Iterable[object], columns: Sequence[str] | None) -> bool:
    return not columns or (not set(map(str, names)) & set(columns) and all(map(names_norm, names)))


def _radii(eps: Any, columns: Sequence[str] | None) -> Any:
    if not isinstance(eps, dict):
        return eps
    if _is_union(eps, columns):
        return {norm: _radii(part, columns) for norm, part in eps.items()}
    return _by_column(eps, columns, 0.0, "eps")


def _mask(mask: Any, columns: Sequence[str] | None) -> Any:
    if isinstance(mask, dict):
        return _by_column(mask, columns, 1, "the mask")
    by_name = isinstance(mask, list) and any(isinstance(name, str) for name in mask)
    return _by_column(dict.fromkeys(mask, 1), columns, 0, "the mask") if by_name else mask


def _bounds(bounds: Any, columns: Sequence[str] | None) -> Any:
    if not isinstance(bounds, dict):
        return bounds
    ranges = _by_column(bounds, columns, (None, None), "bounds")
    ends = [
        [far if pair[side] is None else pair[side] for pair in ranges] for side, far in enumerate((-math.inf, math.inf))
    ]
    return ends if bounds else (-math.inf, math.inf)


def threat_of(
    recipe: Recipe, shape: Sequence[int], columns: Sequence[str] | None = None, **changes: object
) -> ThreatModel:
    """For samples of that ``shape``. ``changes`` that are not None replace the recipe's eps, norm or mask."""
    given = Recipe.parse({name: value for name, value in changes.items() if value is not None})
    new = recipe.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})
    if given.eps is None and find_norm(new.norm).name != (own := find_norm(recipe.norm).name):
        raise ValueError(f"the run's eps is for {own}; give --eps for {find_norm(new.norm).name}")
    threat = ThreatModel(_radii(new.eps, columns), new.norm, _bounds(new.bounds, columns), _mask(new.mask, columns))
    if threat.mask is not None and threat.mask.ndim > len(shape) and len(threat.mask) > 1:
        raise ValueError(f"a mask of shape {tuple(threat.mask.shape)} does not fit samples of shape {tuple(shape)}")
    return threat
