"""``art-s2o sweep``."""

import shlex
import sys
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from art_s2o.cli.common import say
from art_s2o.support.tables import Style


def sweep(
    file: Path,
    /,
    *,
    out: Path,
    data: str | None = None,
    devices: list[str] | None = None,
    processes: int = 1,
    print_jobs: bool = False,
    format: Style = "text",
) -> None:
    """Train and evaluate a grid of settings by seeds, and compare them. The same command resumes it.

    Args:
        file: A recipe file that may also have grid, arms, seeds and evaluate.
        out: The folder of the runs.
        data: The data, in place of the file's.
        devices: Where to run, such as cuda:0 cuda:1; the GPU if there is one.
        processes: Jobs at a time on each device.
        print_jobs: Print a line of commands for each job that is not done, for your own scheduler, and run none.
        format: The table's format.
    """
    from art_s2o.evaluation import Report
    from art_s2o.runs.compare import Comparison
    from art_s2o.runs.folder import Run
    from art_s2o.runs.rows import grouped
    from art_s2o.support import store
    from art_s2o.sweeps.plan import plan
    from art_s2o.sweeps.running import run_jobs

    if processes < 1:
        raise ValueError(f"--processes must be 1 or more, not {processes}")
    jobs = plan(file, out, **({"data": data} if data else {}))
    slots: Sequence[str | None] = devices * processes if devices else [None] * processes
    if print_jobs:
        for job, device in zip((job for job in jobs if not job.report.exists()), cycle(slots), strict=False):
            say(" && ".join(shlex.join(["art-s2o", *command]) for command in job.commands(device)))
        return
    with store.locked(out):
        for job, succeeded in run_jobs(jobs, slots):
            last = job.log.read_text(errors="replace").strip().rpartition("\n")[2]
            print(f"{job.name}: {'done' if succeeded else f'failed. {last}'}", file=sys.stderr)
    if done := [job for job in jobs if job.report.exists()]:
        say(Comparison(grouped((Run.open(job.run), Report.load(job.report)) for job in done), []).table(format))
    if len(done) < len(jobs):
        raise ValueError(f"{len(jobs) - len(done)} of {len(jobs)} jobs failed; their logs are in {out / 'jobs'}")
