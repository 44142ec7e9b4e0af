"""The ``art-s2o`` command. It parses and prints; torch is loaded only once there is work to do."""

import os
import shlex
import signal
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from cyclopts import App, CycloptsError, Parameter

from art_s2o import __version__, recipes
from art_s2o.errors import NonFiniteLoss
from art_s2o.settings import Recipe, Search

app = App(
    name="art-s2o",
    help="Train adversarially robust classifiers, measure their robustness and export them to RobustBench.",
    version=__version__,
    default_parameter=Parameter(consume_multiple=True, negative_iterable=(), negative_none=(), show_default=False),
    result_action="return_value",
)

_NO_MEMORY = "the device ran out of memory; lower --batch-size, or use another --device"


@dataclass
class ModelOptions:
    """What a run would know of its own model.

    Args:
        bounds: Lowest and highest valid input, for a model that is no run.
        num_classes: Its number of outputs, if the data do not show it.
        image_size: The side that image files are brought to for it.
        mean: Its per-channel input mean.
        std: Its per-channel input standard deviation.
    """

    bounds: tuple[float, float] | None = None
    num_classes: int | None = None
    image_size: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None


def _say(text: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text)


def _duration(seconds: float) -> str:
    unit, size = next(
        (u, s) for u, s in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 0)) if seconds >= 2 * s
    )
    return f"{seconds / (size or 1):.0f} {unit}"


def _given(changes: Recipe | None) -> dict[str, Any]:
    fields = {} if changes is None else changes.model_dump(exclude_unset=True)
    if "model_args" in fields:
        fields["model_args"] = {
            key: recipes.read_yaml(str(value).encode(), key) for key, value in fields["model_args"].items()
        }
    return fields


@app.command(help_epilogue=f"Recipes: {', '.join(recipes.names())}.")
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
    settings = recipes.load_recipe(recipe, **_given(changes))
    if out is None and not dry_run:
        raise ValueError("give the run folder with --out")
    from art_s2o.runs import train as job
    from art_s2o.runs.folder import Run, is_run
    from art_s2o.training.callbacks import TensorBoard

    if dry_run or out is None:
        run, seconds = job.estimate(settings, device)
        resolved = yaml.safe_dump(run.recipe.model_dump(mode="json"), sort_keys=False)
        _say(f"{resolved}# {run.shortcuts}\n# estimated time: {_duration(seconds)}")
        return
    callbacks = [TensorBoard(out / "tensorboard")] if tensorboard else []
    done = is_run(out) and Run.open(out).finished
    run = job.train(settings, out, device=device, callbacks=callbacks, progress=progress)
    if done:
        _say(f"{out} had finished already, so nothing was trained now. For a new run, use another --out.")
    elif run.shortcuts and not progress:  # else it stands above the bar
        _say(run.shortcuts)
    history = run.history()
    duration = _duration(sum(record["seconds"] for record in history))
    _say(f"{len(history)} epochs in {duration}. {history[-1].get('stopped', '')}".strip())
    if validated := [record for record in history if "validation_robust_accuracy" in record]:
        best = max(
            validated, key=lambda record: (record["validation_robust_accuracy"], record["validation_clean_accuracy"])
        )
        _say(
            f"Best on held-out training data: epoch {best['epoch']}, {best['validation_clean_accuracy']:.1%} clean, "
            f"{best['validation_robust_accuracy']:.1%} under PGD-{settings.validation_steps}."
        )
    _say(f"Next: art-s2o evaluate {shlex.quote(str(out))}")


@app.command
def evaluate(
    model: str,
    /,
    *,
    attacks: list[str] | None = None,
    data: str | None = None,
    eps: str | None = None,
    norm: str | None = None,
    samples: int | None = None,
    score_training_data: bool = False,
    weights: str | None = None,
    out: Path | None = None,
    curve: bool = True,
    examples: Path | None = None,
    sources: list[Path] | None = None,
    transfer: list[Path] | None = None,
    batch_size: int = 256,
    device: str | None = None,
    seed: int = 0,
    described: Annotated[ModelOptions | None, Parameter(name="*")] = None,
) -> None:
    """Measure clean and robust accuracy, and write a report as JSON and HTML. The same command resumes it.

    Args:
        model: A run folder, a timm name or module:factory.
        attacks: fast (the default), standard, paper, pgd, or attacks by name, such as pgd-100 or torchattacks.PGD.
        data: The test data; a run's own if not given.
        eps: The radius, such as 8/255; a run's own if not given.
        norm: Linf or L2.
        samples: Use only so many: the first of a built-in set, else a draw with each class in proportion.
        score_training_data: Also score samples that the run trained or validated on, which are otherwise left out.
        weights: best or last for a run; else a weights file.
        out: The report's path; in the run's reports folder, else here, if not given.
        curve: Also measure accuracy against eps.
        examples: Save the adversarial examples to this .npz file.
        sources: Separately trained runs. Add black-box accuracy against examples made on them to the report.
        transfer: Other runs. Print the black-box transfer table between all, in place of a report.
        batch_size: Samples per pass.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        seed: Seed of the attacks.
    """
    from art_s2o.runs import evaluate as job
    from art_s2o.runs.folder import Run
    from art_s2o.runs.targets import open_target

    target = open_target(
        model,
        weights=weights,
        model_options=vars(described or ModelOptions()),
        data=data,
        eps=eps,
        norm=norm,
        samples=samples,
        score_training_data=score_training_data,
        beside=[Run.open(folder) for folder in transfer or ()],
    )
    if transfer:
        for note in target.selection.notes:
            warnings.warn(note, stacklevel=1)
        for attack in attacks or ["pgd-20"]:
            _say(job.transfer_between(target, transfer, attack, device, batch_size=batch_size, seed=seed))
        return
    options: dict[str, Any] = {"device": device, "batch_size": batch_size, "seed": seed, "curve": curve}
    report, path = job.evaluate_target(
        target, attacks or ["fast"], out=out, examples=examples, sources=sources or (), **options
    )
    _say(f"{report}\n\nReport: {path}\nPage:   {path.with_suffix('.html')}")


@app.command
def inspect(
    model: str,
    /,
    *,
    estimator: Literal["laplace", "sampling"] = "laplace",
    layers: list[str] | None = None,
    samples: int = 2048,
    data: str | None = None,
    eps: str | None = None,
    norm: str | None = None,
    weights: str | None = None,
    out: Path | None = None,
    batch_size: int = 16,
    device: str | None = None,
    seed: int = 0,
    described: Annotated[ModelOptions | None, Parameter(name="*")] = None,
) -> None:
    """Print each layer's weight correlation and the complexity score, and write the run's page.

    Args:
        model: A run folder, a timm name or module:factory.
        estimator: laplace or sampling.
        layers: Only these Linear or Conv2d layers.
        samples: Most samples used.
        data: The data; a run's training data if not given.
        eps: The radius, such as 8/255; a run's own if not given.
        norm: Linf or L2.
        weights: best or last for a run; else a weights file.
        out: The JSON file's path; the page goes beside it. In the run, else here, if not given.
        batch_size: Samples per pass.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        seed: Seed of the attack and the sampler.
    """
    from art_s2o.runs.inspect import inspect_target
    from art_s2o.runs.targets import open_target

    given: dict[str, Any] = {
        "weights": weights,
        "model_options": vars(described or ModelOptions()),
        "eps": eps,
        "norm": norm,
    }
    target = open_target(model, data=data, score_training_data=True, **given)
    options: dict[str, Any] = {
        "estimator": estimator,
        "layers": layers,
        "samples": samples,
        "batch_size": batch_size,
        "seed": seed,
    }
    statistics, path = inspect_target(target, model, own_data=data is None, out=out, device=device, **options)
    _say(f"{statistics}\n\nStatistics: {path}\nPage:       {path.with_suffix('.html')}")


@app.command
def export(
    run: Path,
    /,
    *,
    name: str,
    out: Path | None = None,
    format: Literal["robustbench", "timm"] = "robustbench",
    weights: Literal["best", "last"] = "best",
    evaluate: bool = False,
    dataset: str | None = None,
    eps: str | None = None,
    title: str = "",
    link: str = "",
    authors: str = "",
    venue: str = "",
    footnote: str = "",
    checkpoint_url: str = "",
    code_url: str = "",
    additional_data: bool | None = None,
    imagenet: Path | None = None,
    batch_size: int = 256,
    device: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a run as a RobustBench submission, or as a folder for timm.

    Args:
        run: The run folder.
        name: The model's id, such as Doe2027Example.
        out: Where to write; the folder export in the run if not given.
        format: robustbench or timm.
        weights: The run's best or last weights.
        evaluate: First run AutoAttack on the board's test set, unless the run has that report. It resumes.
        dataset: The data set's name, if the run's data were a folder.
        eps: The radius to submit at, if it is not the run's.
        title: The paper's title.
        link: The paper's address.
        authors: The paper's authors.
        venue: Where it appeared.
        footnote: Shown on the leaderboard; it declares a run's generated data if not given.
        checkpoint_url: Where the weights will be.
        code_url: Where the code is.
        additional_data: Whether extra real data were used; if not given, true for a run with those or with pretraining.
        imagenet: For ImageNet, the folder that holds val.
        batch_size: Samples per pass of the evaluation.
        device: Where to evaluate.
        overwrite: Replace a different export of the same name.
    """
    from art_s2o.export.source import check_name
    from art_s2o.runs.export import RunExport

    check_name(name, "the name")
    job, out = RunExport(run, weights=weights, dataset=dataset, eps=eps, imagenet=imagenet), out or run / "export"
    if evaluate:
        job.evaluate(device, batch_size)
    if os.environ.get("RANK", "0") != "0":
        return
    if format == "timm":
        _say(f"Wrote {job.to_timm(name, out, overwrite)}")
        if job.run.unfinished:
            warnings.warn(job.run.unfinished, stacklevel=1)
        return
    details = {"title": title, "link": link, "authors": authors, "venue": venue, "footnote": footnote}
    submission = job.to_robustbench(
        name, out, additional_data, checkpoint_url=checkpoint_url, code_url=code_url, overwrite=overwrite, **details
    )
    _say(f"Wrote {submission.weights}; loaded back, it gives the model's logits.\nIssue text: {submission.issue}")
    for path in submission.edited:
        _say(f"What you filled in is kept. For any other edits, see {path}")
    for item in submission.missing:
        _say(f"Missing: {item}.")
    if job.board is not None and submission.admissible and not submission.info["autoattack_acc"]:
        _say(f"AutoAttack would take about {_duration(job.evaluation_seconds(device))} here. Add --evaluate to run it.")


@app.command
def compare(
    *runs: Path,
    format: Literal["text", "markdown", "latex", "csv"] = "text",
    plot: Path | None = None,
    weights: Literal["best", "last"] = "best",
    dataset: str | None = None,
    eps: str | None = None,
    model_info: Path | None = None,
    published: bool = True,
) -> None:
    """Set evaluated runs beside each other and beside published RobustBench entries.

    Args:
        runs: Run folders. Those that differ only in their seed are shown as mean and standard deviation.
        format: The table's format.
        plot: Also plot clean against robust accuracy to this .png, .svg or .pdf file.
        weights: The runs' best or last weights.
        dataset: The data set's name, if the runs' data were a folder.
        eps: The radius to compare at, if it is not each run's own.
        model_info: A folder of RobustBench's JSON records, in place of the entries that ship with art-s2o.
        published: Show published entries.
    """
    from art_s2o.reports.compare import compare as compare_runs

    comparison = compare_runs(
        runs, weights=weights, dataset=dataset, eps=eps, model_info=model_info, published=published
    )
    if plot is not None:
        comparison.plot(plot)
    _say(comparison.table(format))


@app.command(help_epilogue=f"Recipes: {', '.join(recipes.names(searches=True))}.")
def search(
    recipe: str,
    /,
    *,
    out: Path,
    device: str | None = None,
    progress: bool = True,
    changes: Annotated[Search | None, Parameter(name="*")] = None,
) -> None:
    """Search the RobNet space for a robust architecture. The same command resumes it.

    Args:
        recipe: A search recipe's name or a YAML file. Every flag below replaces one of its fields.
        out: The search's folder.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        progress: Show progress bars.
    """
    settings = recipes.load_search(recipe, **_given(changes))
    from art_s2o.search import search as run_search

    result = run_search(settings, out, device=device, progress=progress)
    _say(f"{result}\n\nPage: {out / 'search.html'}\nNext: art-s2o train RECIPE --model {result.ranked[0].model}")


def main(arguments: Sequence[str] | None = None) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            app(arguments, exit_on_error=False, print_error=False)
    except (CycloptsError, ValueError, OSError, ImportError, NonFiniteLoss) as error:
        print(f"art-s2o: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except (RuntimeError, MemoryError) as error:
        from art_s2o.hardware import out_of_memory

        if not out_of_memory(error):
            raise
        print(f"art-s2o: {error if 'batch_size' in str(error) else _NO_MEMORY}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("art-s2o: stopped; the same command goes on from what was saved", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
