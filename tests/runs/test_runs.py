import contextlib
import json
import os
import resource
import shutil
import signal

import pytest
import torch
from helpers import blobs, kill_often, random_state, same_weights, write_npz

from art_s2o import load_model
from art_s2o.cli import main
from art_s2o.runs import saving
from art_s2o.runs import train as job
from art_s2o.runs.evaluate import evaluate_target
from art_s2o.runs.folder import Run
from art_s2o.runs.targets import run_target
from art_s2o.support import store
from art_s2o.support.errors import NonFiniteLoss

EVERYTHING = {
    "method": "trades",
    "awp": True,
    "crop": 1,
    "accumulate": 2,
    "model": "test_efficientnet",
    "model_args": {"drop_rate": 0.2},
}


def train(recipe, out, **options):
    return job.train(recipe, out, device="cpu", progress=False, **options)


def outcome(run):
    history = [{key: value for key, value in record.items() if key != "seconds"} for record in run.history()]
    return history, [run.weights(which).read_bytes() for which in ("best", "last")]


def command(*words):
    return main([str(word) for word in words])


def test_run_folder(finished_run):
    record, before = json.loads((finished_run.folder / "run.json").read_text()), random_state()
    model = load_model(finished_run.folder)
    assert random_state() == before
    assert (record["format_version"], record["finished"], record["recipe"]["amp"]) == (2, True, None)
    assert record["versions"]["torch"] in torch.__version__
    x, y = blobs(seed=2)
    assert not model.training
    assert (model(x).argmax(1) == y).float().mean() > 0.9
    assert [record["epoch"] for record in finished_run.history()] == [1, 2, 3]


def test_killed_at_random_moments_it_ends_bit_for_bit_the_same(tiny, tmp_path, monkeypatch):
    def updates():
        with contextlib.suppress(ValueError):
            return store.read_state(tmp_path / "killed/checkpoint.pt")["updates"]
        return 0

    monkeypatch.setattr(saving, "CHECKPOINT_SECONDS", 0)
    unbroken = train(recipe := tiny(**EVERYTHING), tmp_path / "unbroken")
    kill_often(lambda: train(recipe, tmp_path / "killed"), updates, 4)
    assert 0 < updates() < 9
    assert outcome(train(recipe, tmp_path / "killed")) == outcome(unbroken)
    assert not list((tmp_path / "killed").glob(".*.partial"))


def test_an_evaluation_killed_at_random_moments_ends_the_same(finished_run, tmp_path):
    def evaluation(name):
        options = {"out": tmp_path / name, "device": "cpu", "chunk_size": 3, "curve": True}
        report = evaluate_target(run_target(finished_run.folder, eps=0.2), **options)[0]
        return report.robust.tolist(), report.curve, report.passes

    unbroken = evaluation("unbroken")
    kill_often(lambda: evaluation("killed"), lambda: len(list(tmp_path.glob(".*.state/*.pt"))), 4)
    assert evaluation("killed") == unbroken
    assert not list(tmp_path.glob(".*.state"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_in_the_middle_of_an_epoch(number, tiny, finished_run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tiny(), tmp_path, callbacks=[lambda _: os.kill(os.getpid(), number)])
    assert store.read_state(tmp_path / "checkpoint.pt")["progress"]["batches_done"] == 1
    assert outcome(train(tiny(), tmp_path)) == outcome(finished_run)


def test_a_full_disk_loses_nothing(tiny, finished_run, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match="could not write"):
            train(
                tiny(), tmp_path, callbacks=[lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))]
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome(train(tiny(), tmp_path)) == outcome(finished_run)


def test_never_overwrites(tiny, finished_run, tmp_path):
    before = outcome(finished_run)
    with pytest.raises(ValueError, match=r"different run, with lr=0\.2"):
        train(tiny(lr=0.1), finished_run.folder)
    with pytest.raises(ValueError, match="different data"):
        train(tiny(data=str(write_npz(tmp_path / "other", count=121))), finished_run.folder)
    with pytest.raises(ValueError, match="neither empty nor a run"):
        train(tiny(), tmp_path)
    with store.locked(finished_run.folder), pytest.raises(ValueError, match="another command"):
        train(tiny(), finished_run.folder)
    assert outcome(train(tiny(), finished_run.folder)) == before


def test_starts_from_existing_weights(tiny, finished_run, tmp_path):
    run = train(tiny(init_weights=str(finished_run.folder), lr=1e-12, epochs=1), tmp_path)
    assert torch.allclose(load_model(run.folder).linear.weight, load_model(finished_run.folder).linear.weight)


def test_divergence_leaves_the_last_good_checkpoint(tiny, tmp_path):
    with pytest.raises(NonFiniteLoss, match="epoch 2"):
        train(tiny(method="test_runs:Diverging", alpha=0, average=0), tmp_path)
    assert same_weights(store.read_state(tmp_path / "checkpoint.pt")["model"], load_model(tmp_path, "last"))
    assert len(Run.open(tmp_path).history()) == 1


class Diverging:
    calls = 0

    def __call__(self, batch):
        self.calls += 1
        return batch.criterion(batch.adversarial_logits, batch.y) * (1 if self.calls < 9 else torch.nan), 0


def test_validation_is_held_out_of_the_training_set(tiny, data, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(data / "train.npz", tmp_path / "data")  # there is no test set to touch
    prepared = job._set_up(tiny(data=str(tmp_path / "data"), flip=False), tmp_path, torch.device("cpu"))
    trained_on = {x.numpy().tobytes() for shard in prepared.batches.epoch(0, 0, 0) for x in shard.x}
    held = {(x / 255).numpy().tobytes() for x in prepared.validation.take(torch.arange(24))[0]}
    assert (len(trained_on), len(held), trained_on & held) == (96, 24, set())


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"schedule": "step", "warmup": 0, "epochs": 4}, [0.2, 0.02, 0.002, 0.002]),
        ({"schedule": "cosine", "warmup": 0.25, "epochs": 4}, [0.2, 0.15, 0.05, 0]),
    ],
)
def test_schedules(changes, rates, tiny, tmp_path):
    history = train(tiny(**changes, method="clean", validation_size=0), tmp_path).history()
    assert [record["lr"] for record in history] == pytest.approx(rates)
