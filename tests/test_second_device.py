"""tests/device on the simulated device, which changes torch for good and so needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
KNOWN_RELEASE = "2.14."


def test_everything_runs_on_the_simulated_device(tmp_path):
    if not torch.__version__.startswith(KNOWN_RELEASE):
        trial = "import simdevice, torch; torch.nn.Linear(2, 2).to('sim:0')(torch.ones(2).to('sim:0')).sum().backward()"
        failure = subprocess.run([sys.executable, "-c", trial], cwd=HERE / "device", capture_output=True, text=True)
        if failure.returncode:
            pytest.skip(
                f"the simulated device rests on private parts of torch {KNOWN_RELEASE}x: {failure.stderr[-200:]}"
            )
    result = subprocess.run(
        [sys.executable, "-m", "pytest", HERE / "device", "--tb=short", "--basetemp", tmp_path],
        env=os.environ | {"TEST_DEVICE": "sim:0"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
