"""``art-s2o evaluate``."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from art_s2o.cli.common import ModelOptions, say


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
        norm: Linf, L2 or module:Class.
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
        for note in target.chosen.notes:
            warnings.warn(note, stacklevel=1)
        for attack in attacks or ["pgd-20"]:
            say(job.transfer_between(target, transfer, attack, device, batch_size=batch_size, seed=seed))
        return
    options: dict[str, Any] = {"device": device, "batch_size": batch_size, "seed": seed, "curve": curve}
    report, path = job.evaluate_target(
        target, attacks or ["fast"], out=out, examples=examples, sources=sources or (), **options
    )
    say(f"{report}\n\nReport: {path}\nPage:   {path.with_suffix('.html')}")
