"""Everything that the product does, on a device that is not the CPU.

That is the simulated one, in a process that tests/test_second_device.py starts, unless TEST_DEVICE names a real one.
"""

import os
from contextlib import contextmanager

import pytest
import torch

from art_s2o.support import hardware
from art_s2o.training.update import Update

NAME = os.environ.get("TEST_DEVICE", "sim:0")
if NAME == "sim:0":
    import simdevice


@pytest.fixture
def device():
    torch._dynamo.reset()
    return str(hardware.choose_device(NAME))


@pytest.fixture
def simulated():
    if NAME != "sim:0":
        pytest.skip("needs the simulated device")
    return simdevice


@pytest.fixture(params=["float64", "no float64"])
def any_device(request, device, monkeypatch):
    """The device as it is, and like MPS."""
    if request.param == "no float64":
        monkeypatch.setattr(request.getfixturevalue("simulated"), "NO_FLOAT64", True)
    hardware._describe_accelerator.cache_clear()
    yield device
    hardware._describe_accelerator.cache_clear()


@pytest.fixture
def like_a_card(monkeypatch):
    """Give the simulated device a CUDA card's description, so that the code for one runs. It has no compiler."""

    def supply(name="NVIDIA A100", bfloat16=True):
        real, card = hardware.describe, hardware.Hardware("cuda", name, bfloat16)
        monkeypatch.setattr(hardware, "describe", lambda device: card if device.type == "sim" else real(device))

    return supply


@contextmanager
def _no_waiting():
    if NAME == "sim:0":
        simdevice.waits.clear()
        yield
        assert not +simdevice.waits
    elif NAME.startswith("cuda"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        yield


@pytest.fixture
def no_waiting():
    return _no_waiting


@pytest.fixture
def watched_updates(monkeypatch):
    """Fail on any update that waits for the device, and list those that were watched.

    The first is left out, since it probes the shortcuts. On a real card so are the next two and any of a new
    shape: there the compiler and cuDNN time their kernels.
    """
    plain, watched = Update.__call__, []

    def call(update, shards, epochs_done):
        settling = update.count == 0 or (NAME != "sim:0" and (update.count < 3 or not shards[0].usual))
        if settling or update.device.type == "cpu":
            return plain(update, shards, epochs_done)
        watched.append(update.count)
        with _no_waiting():
            return plain(update, shards, epochs_done)

    monkeypatch.setattr(Update, "__call__", call)
    return watched
