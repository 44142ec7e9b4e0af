"""What the commands share."""

from collections.abc import Mapping
from dataclasses import dataclass

from art_s2o import recipes
from art_s2o.recipes.settings import Recipe
from art_s2o.support import launch


@dataclass
class ModelOptions:
    """What a run would know of its own model.

    Args:
        bounds: Lowest and highest valid input, for a model that is no run.
        num_classes: Its number of outputs, if the data do not show it.
        image_size: The side that image files are brought to for it.
        label: A table's column of labels.
        mean: Its per-channel input mean.
        std: Its per-channel input standard deviation.
    """

    bounds: tuple[float, float] | None = None
    num_classes: int | None = None
    image_size: int | None = None
    label: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None


def say(text: object) -> None:
    if launch.number("RANK") == 0:
        print(text)


def duration(seconds: float) -> str:
    unit, size = next(
        (u, s) for u, s in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 0)) if seconds >= 2 * s
    )
    return f"{seconds / (size or 1):.0f} {unit}"


def given(changes: Recipe | None, plugin_settings: Mapping[str, str]) -> dict[str, object]:
    """The settings among the flags. Those whose type is unknown here are read as YAML."""

    def read(texts: Mapping[str, object]) -> dict[str, object]:
        return {key: recipes.read_yaml(str(text).encode(), key) for key, text in texts.items()}

    fields = {} if changes is None else changes.model_dump(exclude_unset=True)
    fields |= {name: read(fields[name]) for name in ("model_args", "method_args") if name in fields}
    return fields | read({key.replace("-", "_"): text for key, text in plugin_settings.items()})
