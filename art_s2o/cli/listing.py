"""``art-s2o list``."""

from typing import Literal

from art_s2o import recipes
from art_s2o.cli.common import say
from art_s2o.support import tables


def listing(kind: Literal["attacks", "recipes", "models"] | None = None, /) -> None:
    """List the attacks, recipes and models that can be named.

    Args:
        kind: Only these.
    """
    if kind in (None, "recipes"):
        names = [*recipes.names(), *recipes.names(searches=True)]
        say(tables.render([["recipe", "what it is"], *([name, recipes.summary(name)] for name in names)]) + "\n")
    if kind in (None, "attacks"):
        from art_s2o.evaluation.suites import ATTACKS

        say(tables.render([["attack", "what runs"], *ATTACKS.items()]) + "\n")
    if kind in (None, "models"):
        from art_s2o.models.registry import MODELS

        say(tables.render([["model", "what it is"], *MODELS.items()]) + "\n")
