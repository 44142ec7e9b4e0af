"""Running a sweep's jobs, each in a process of its own, so that one that fails leaves the others alone."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from art_s2o.sweeps.plan import Job


def _work(job: Job, device: str | None, threads: int) -> Generator[bool | None, None, None]:
    """Yields None while the job runs, and at last whether it succeeded."""
    environment = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)
    with job.log.open("wb") as log:
        for command in job.commands(device):
            with subprocess.Popen(
                [sys.executable, "-m", "art_s2o", *command], stdout=log, stderr=log, env=environment
            ) as child:
                try:
                    while child.poll() is None:
                        yield None
                finally:
                    child.terminate()  # it saves, if the sweep is stopped
            if child.returncode:
                break
    yield not child.returncode


def run_jobs(jobs: Sequence[Job], slots: Sequence[str | None]) -> Iterator[tuple[Job, bool]]:
    """Each job that was not yet done as it ends, and whether it succeeded. ``slots`` has each process's device."""
    waiting, running = deque(job for job in jobs if not job.report.exists()), dict[int, Any]()
    threads = max(1, torch.get_num_threads() // len(slots))
    try:
        while waiting or running:
            for slot, device in enumerate(slots):
                if slot not in running and waiting:
                    running[slot] = (job := waiting.popleft()), _work(job, device, threads)
                if slot in running and (succeeded := next(running[slot][1])) is not None:
                    yield running.pop(slot)[0], succeeded
            time.sleep(0.1)
    finally:
        for _, work in running.values():
            work.close()
