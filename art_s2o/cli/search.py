"""``art-s2o search``."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from art_s2o import recipes
from art_s2o.cli.common import given, say
from art_s2o.recipes.settings import SearchRecipe


def search(
    recipe: str,
    /,
    *,
    out: Path,
    device: str | None = None,
    progress: bool = True,
    changes: Annotated[SearchRecipe | None, Parameter(name="*")] = None,
    **plugin_settings: Annotated[str, Parameter(show=False)],
) -> None:
    """Search the RobNet space for a robust architecture. The same command resumes it.

    Args:
        recipe: A search recipe's name or a YAML file. Every flag below replaces one of its fields.
        out: The search's folder.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        progress: Show progress bars.
    """
    settings = recipes.load_search(recipe, **given(changes, plugin_settings))
    from art_s2o.search import search as run_search

    result = run_search(settings, out, device=device, progress=progress)
    say(f"{result}\n\nPage: {out / 'search.html'}\nNext: art-s2o train RECIPE --model {result.ranked[0].model}")
