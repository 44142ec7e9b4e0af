"""``art-s2o evaluate``."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from art_s2o.cli.common import ModelOptions, say
from art_s2o.support.errors import NotRobustEnough
from art_s2o.threat import read_entries


def evaluate(
    *models: str,
    attacks: list[str] | None = None,
    data: str | None = None,
    eps: str | None = None,
    norm: str | None = None,
    mask: str | None = None,
    label_map: str | None = None,
    samples: int | None = None,
    validation: bool = False,
    fail_under: float | None = None,
    corruptions: Path | None = None,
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
        models: Run folders, timm names, Hugging Face ids or module:factory.
        attacks: fast (the default), standard, paper, pgd, or attacks by name, such as pgd-100 or torchattacks.PGD.
        data: The test data; a run's own if not given.
        eps: The radius, such as 8/255; a union, as Linf=8/255,L1=12; or by column. A run's own if not given.
        norm: Linf, L2, L1 or module:Class.
        mask: What alone may change: a table's columns, or a .npy file.
        label_map: Which of the model's classes each of the data's is, by name or number, as in cat=tabby,dog=207.
        validation: Score the samples that a run held out of its training data, to choose settings by.
        fail_under: Exit with 2 if the robust accuracy is under this fraction, or the verdict is unreliable.
        corruptions: A folder of CIFAR-10-C or CIFAR-100-C. Print accuracy by corruption, in place of a report.
        samples: Use only so many: the first of a built-in set, else a draw with each class in proportion.
        score_training_data: Also score samples that the run trained or validated on, which are otherwise left out.
        weights: best or last for a run; else a weights file.
        out: The report's path; in the run's reports folder, else here, if not given.
        curve: Also measure accuracy against eps.
        examples: Save the adversarial examples to this .npz file, or as PNG files in this folder.
        sources: Separately trained runs. Add black-box accuracy against examples made on them to the report.
        transfer: Other runs. Print the black-box transfer table between all, in place of a report.
        batch_size: Samples per pass.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        seed: Seed of the attacks.
    """
    if not models or (len(models) > 1 and (out or examples)):
        raise ValueError("name a run or a model; only one if you give --out or --examples")
    if fail_under is not None and (not 0 <= fail_under <= 1 or transfer or corruptions):
        raise ValueError(
            "--fail-under is a robust accuracy from 0 to 1, such as 0.4; not for --transfer or --corruptions"
        )
    if not isinstance(mapping := read_entries(label_map or {}, "the label map"), dict):
        raise ValueError(f"--label-map has the form cat=tabby,dog=207, and not {label_map!r}")

    from art_s2o.runs import evaluate as job
    from art_s2o.runs.folder import Run
    from art_s2o.runs.targets import open_target

    chosen: dict[str, Any] = {"data": data, "eps": eps, "norm": norm, "mask": mask, "samples": samples}
    chosen |= {"validation": validation, "score_training_data": score_training_data}
    chosen |= {"label_map": {str(name): str(output) for name, output in mapping.items()}}
    chosen |= {
        "beside": [Run.open(folder) for folder in transfer or ()],
        "model_options": vars(described or ModelOptions()),
    }
    options: dict[str, Any] = {"device": device, "batch_size": batch_size}
    failures = []
    for model in models:
        if len(models) > 1:
            say(f"\n{model}")
        if corruptions is not None:
            say(
                "{}\n\nReport: {}".format(
                    *job.corruptions_of_run(model, weights, corruptions, out, samples=samples, **options)
                )
            )
            continue
        target = open_target(model, weights=weights, **chosen)
        if transfer:
            for note in target.chosen.notes:
                warnings.warn(note, stacklevel=1)
            for attack in attacks or ["pgd-20"]:
                say(job.transfer_between(target, transfer, attack, seed=seed, **options))
            continue
        report, path = job.evaluate_target(
            target,
            attacks or ["fast"],
            out=out,
            examples=examples,
            sources=sources or (),
            seed=seed,
            curve=curve,
            **options,
        )
        say(f"{report}\n\nReport: {path}\nPage:   {path.with_suffix('.html')}")
        if fail_under is not None and (report.unreliable or report.robust_accuracy < fail_under):
            low = f"{report.robust_accuracy:.2%}, under {fail_under:.2%}"
            failures.append(f"the robust accuracy of {model} is {'unreliable' if report.unreliable else low}")
    if failures:
        raise NotRobustEnough("; ".join(failures))
