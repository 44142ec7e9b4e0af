"""``art-s2o train``."""

import shlex
from pathlib import Path
from typing import Annotated

import yaml
from cyclopts import Parameter

from art_s2o import recipes
from art_s2o.cli.common import duration, given, say
from art_s2o.recipes.settings import Recipe


def train(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    device: str | None = None,
    dry_run: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
    changes: Annotated[Recipe | None, Parameter(name="*")] = None,
    **plugin_settings: Annotated[str, Parameter(show=False)],
) -> None:
    """Train a recipe into a run folder. The same command resumes it.

    Args:
        recipe: A recipe's name, a YAML file or a run. Every flag below replaces one of its fields.
        out: The run folder.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        dry_run: Print the settings and a measured time estimate, and write nothing.
        tensorboard: Also log to the folder tensorboard in the run.
        progress: Show a progress bar.
    """
    settings = recipes.load_recipe(recipe, **given(changes, plugin_settings))
    if out is None and not dry_run:
        raise ValueError("give the run folder with --out")
    from art_s2o.runs import train as job
    from art_s2o.runs.folder import Run, is_run
    from art_s2o.training.callbacks import TensorBoard
    from art_s2o.training.validation import CLEAN, ROBUST, merit

    if dry_run or out is None:
        run, seconds = job.estimate(settings, device)
        resolved = yaml.safe_dump(run.recipe.model_dump(mode="json"), sort_keys=False)
        say(f"{resolved}# {run.shortcuts}\n# estimated time: {duration(seconds)}")
        return
    callbacks = [TensorBoard(out / "tensorboard")] if tensorboard else []
    done = is_run(out) and Run.open(out).finished
    run = job.train(settings, out, device=device, callbacks=callbacks, progress=progress)
    if done:
        say(f"{out} had finished already, so nothing was trained now. For a new run, use another --out.")
    elif run.shortcuts and not progress:  # else it stands above the bar
        say(run.shortcuts)
    history = run.history()
    seconds = sum(record["seconds"] for record in history)
    say(f"{len(history)} epochs in {duration(seconds)}. {history[-1].get('stopped', '')}".strip())
    if validated := [record for record in history if ROBUST in record]:
        best = max(validated, key=merit)
        say(
            f"Best on held-out training data: epoch {best['epoch']}, {best[CLEAN]:.1%} clean, "
            f"{best[ROBUST]:.1%} under a short search."
        )
    say(f"Next: art-s2o evaluate {shlex.quote(str(out))}")
