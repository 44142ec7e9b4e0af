"""Image files decoded ahead of the step."""

import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch
from helpers import write_images

from art_s2o.data import ahead, samples
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.folders import ImageFiles
from art_s2o.data.sources import open_split
from art_s2o.runs.train import train
from art_s2o.support.randomness import seeded
from art_s2o.threat import ThreatModel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images")


def batches_of(folder, monkeypatch, streamed):
    monkeypatch.setattr(samples, "RESIDENT_BYTES", 0 if streamed else 2**30)
    files = open_split(str(folder), "train")[0]
    return ShuffledBatches(files, 8, ThreatModel(0.1), torch.device("cpu"), crop=2, flip=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_streamed_batches_equal_resident_ones(workers, images, monkeypatch):
    def epoch(streamed):
        with seeded(0):
            return [shard[:2] for shard in batches_of(images, monkeypatch, streamed).epoch(0, 1, 2)]

    monkeypatch.setattr(ahead, "count_workers", lambda _: workers)
    torch.testing.assert_close(epoch(True), epoch(False), rtol=0, atol=0)


def test_files_are_decoded_while_the_step_runs(images, monkeypatch):
    batches, decoded = batches_of(images, monkeypatch, True), multiprocessing.get_context("fork").Semaphore(0)
    monkeypatch.setattr(ImageFiles, "decode", lambda *args, plain=ImageFiles.decode: decoded.release() or plain(*args))
    epoch = batches.epoch(0, 0, 0)
    next(epoch)
    assert [decoded.acquire(timeout=20) for _ in range(3)] == [True] * 3
    workers, start = multiprocessing.active_children(), time.monotonic()
    epoch.close()
    while any(worker.is_alive() for worker in workers):
        assert time.monotonic() < start + 15, "the workers outlive an abandoned epoch"


def test_a_broken_file_is_named_in_one_line(images, monkeypatch):
    batches = batches_of(images, monkeypatch, True)
    for path in (images / "class2").iterdir():
        path.write_bytes(b"no image")
    with pytest.raises(ValueError, match=r"^cannot read the image .*class2[^\n]*$"):
        list(batches.epoch(0, 0, 0))


def test_a_signal_to_the_whole_job_saves_and_the_run_resumes_exactly(images, tiny, tmp_path, monkeypatch):
    def signal_all(*args, plain=ShuffledBatches.epoch):
        for number, shard in enumerate(plain(*args)):
            if (args[2], number) == (1, 2):
                for pid in (*(worker.pid for worker in multiprocessing.active_children()), os.getpid()):
                    os.kill(pid, signal.SIGTERM)
            yield shard

    monkeypatch.setattr(samples, "RESIDENT_BYTES", 0)
    recipe = tiny(data=str(images), batch_size=8, crop=1)
    with monkeypatch.context() as patch:
        patch.setattr(ShuffledBatches, "epoch", signal_all)
        with pytest.raises(KeyboardInterrupt):
            train(recipe, tmp_path / "cut", device="cpu", progress=False)
    assert torch.load(tmp_path / "cut/checkpoint.pt")["progress"]["batches_done"] == 3
    cut, whole = (train(recipe, tmp_path / name, device="cpu", progress=False) for name in ("cut", "whole"))
    assert cut.weights("last").read_bytes() == whole.weights("last").read_bytes()
