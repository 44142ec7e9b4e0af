"""``art-s2o export``."""

from pathlib import Path
from typing import Literal

from art_s2o.cli.common import duration, say
from art_s2o.support import launch


def export(
    run: Path,
    /,
    *,
    name: str,
    out: Path | None = None,
    format: str = "robustbench",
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
    corruptions: Path | None = None,
    imagenet: Path | None = None,
    batch_size: int = 256,
    device: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a run as a RobustBench submission, as an ONNX or pt2 file for production, or as a folder for timm.

    Args:
        run: The run folder.
        name: The model's id, such as Doe2027Example.
        out: Where to write; the folder export in the run if not given.
        format: robustbench, onnx, pt2, timm or module:function.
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
        corruptions: Submit to the board of common corruptions, from this folder of CIFAR-10-C or CIFAR-100-C.
        imagenet: For ImageNet, the folder that holds val.
        batch_size: Samples per pass of the evaluation.
        device: Where to evaluate.
        overwrite: Replace a different export of the same name.
    """
    from art_s2o.export.order import find_format
    from art_s2o.export.original import check_name
    from art_s2o.runs.export import RunExport

    check_name(name, "the name")
    find_format(format)
    job, out = RunExport(run, weights=weights, dataset=dataset, eps=eps, imagenet=imagenet), out or run / "export"
    if corruptions is not None:
        job.corrupt(corruptions, device, batch_size)
    elif evaluate:
        job.evaluate(device, batch_size)
    if launch.number("RANK"):
        return
    details: dict[str, object] = {
        "title": title,
        "link": link,
        "authors": authors,
        "venue": venue,
        "footnote": footnote,
    }
    details |= {"checkpoint_url": checkpoint_url, "code_url": code_url, "additional_data": additional_data}
    written = job.write(format, name, out, overwrite, **details)
    say("\n".join([f"Wrote {written.path}", *written.notes]))
    if job.board is not None and written.lacks_figure:
        say(f"AutoAttack would take about {duration(job.evaluation_seconds(device))} here. Add --evaluate to run it.")
