"""``art-s2o predict``."""

import json
from pathlib import Path
from typing import Literal

from art_s2o.cli.common import say
from art_s2o.support import tables


def predict(
    run: Path,
    /,
    *files: Path,
    format: Literal["text", "csv", "json"] = "text",
    weights: Literal["best", "last"] = "best",
    batch_size: int = 64,
    device: str | None = None,
) -> None:
    """Print each file's class and confidence, with the preprocessing of training.

    Args:
        run: The run folder.
        files: Images, or folders of them; CSV files for a run on a table.
        format: How to print.
        weights: The run's best or last weights.
        batch_size: Samples per pass.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
    """
    from art_s2o.runs import predict as job

    answers = job.predict(run, files, weights=weights, batch_size=batch_size, device=device)
    header, style = ["file", "class", "confidence"], ".1%" if format == "text" else ".6f"
    if format == "json":
        say(json.dumps([dict(zip(header, answer, strict=True)) for answer in answers], indent=1))
    else:
        say(tables.render([header, *([file, name, f"{share:{style}}"] for file, name, share in answers)], format))
