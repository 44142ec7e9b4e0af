import json
import math
import os
import signal
import sys

import numpy as np
import pytest
import torch
from helpers import TINY_SEARCH, blobs, write_images, write_npz

from art_s2o import load_model, recipes
from art_s2o.cli import app, main
from art_s2o.data import samples
from art_s2o.evaluation import Report
from art_s2o.export.zoo.boards import Board
from art_s2o.runs.folder import Run
from art_s2o.runs.train import train
from art_s2o.search import SearchResult
from art_s2o.statistics import WeightStatistics

NARROW = {
    "lean_resnet": {"model_args": {"width": 8, "features": 16}},
    "small_cnn": {"model_args": {"width": 4, "features": 16}},
    "mlp": {"eps": {"Linf": 0.03, "L1": 1}, "bounds": (0, 1), "min_epoch": 32},
    "resnet18.a1_in1k": {"model": "test_resnet", "pretrained": False, "eps": 0.03, "min_side": 16, "min_epoch": 32},
    "preact_resnet18": {"model": "wrn_10_1"},
    "wrn_34_10": {"model": "wrn_10_1"},
    "wrn_28_10_silu": {"model": "wrn_10_1_silu"},
}
SHORT = {"epochs": 2, "batch_size": 8, "train_size": 24, "max_iter": 2, "validation_steps": 1, "validation_size": 4}
WARM_UPS = {"eps_warmup": 0.5, "alpha_warmup": 0.5, "awp_warmup": 0.5}


@pytest.mark.parametrize("name", recipes.names())
def test_every_recipe(name, device, like_a_card, watched_updates, data, tmp_path):
    like_a_card()
    shipped = recipes.load_recipe(name)
    changes = SHORT | WARM_UPS | NARROW[shipped.model] | {"data": str(data), "spectral_interval": 2}
    changes["model_args"] = shipped.model_args | changes.get("model_args", {})
    if name == "modern":
        changes["extra_data"] = str(data / "test.npz")
    run = train(recipes.load_recipe(name, **changes), tmp_path, device=device, progress=False)
    assert [math.isfinite(record["loss"]) for record in run.history()] == [True, True]
    assert len(watched_updates) >= 3
    assert run.shortcuts.startswith("Shortcuts on: channels-last") == (shipped.model != "mlp")
    assert load_model(tmp_path)(blobs(2)[0]).isfinite().all()


@pytest.mark.parametrize("name", recipes.names(searches=True))
def test_every_search(name, device, watched_updates, data, tmp_path):
    changes = TINY_SEARCH | {"data": str(data), "batch_size": 16, "train_size": 48, "finetune_epochs": 1}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (changes | {"candidates": 2, "keep": 1}).items()]
    assert main(["search", name, *flags, "--out", str(tmp_path), "--device", device]) == 0
    assert len(SearchResult.load(tmp_path / "search.json").ranked) == 2
    assert watched_updates


def test_every_command(any_device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "data")
    small = "--data data --epochs 2 --batch-size 32 --eps-warmup 0 --no-progress"
    brief = "--data data --epochs 1 --max-iter 1 --samples 2 --out madry"
    np.save("mask.npy", np.tri(8))
    (tmp_path / "sweep.yaml").write_text("base: digits")
    (tmp_path / "corrupted").mkdir()
    for name, values in {"labels": np.zeros(5, int), "fog": np.zeros((5, 8, 8, 3), np.uint8)}.items():
        np.save(f"corrupted/{name}.npy", values)
    on_the_device = [
        f"train cpu {small} --model-args.width 4 --dry-run",
        f"train cpu {small} --model-args.width 4 --out a",
        f"train cpu {small} --model-args.width 4 --out pair --members 2 --lotos 0.1",
        "evaluate a --samples 3 --out report.json --examples examples",
        "evaluate pair --samples 4 --no-curve --attacks fgsm --sources a",
        "evaluate a --samples 2 --transfer pair",
        "evaluate a --attacks fgsm --no-curve",
        "evaluate a --samples 3 --eps L2=2,L1=9 --mask mask.npy --examples masked.npz",
        "evaluate a --corruptions corrupted",
        "predict a examples",
        f"capacity {brief} --widths 2",
        f"restarts {brief} --starts 2",
        "sweep sweep.yaml --out sweep --print-jobs",
        "inspect a --samples 8 --out laplace.json",
        "inspect a --samples 8 --estimator sampling --layers linear --out sampling.json",
        "export a --name A --dataset cifar --out zoo",
        "export a --name A --format timm --out timm",
    ]
    lines = [f"{line} --device{'s' * line.startswith('sweep')} {any_device}" for line in on_the_device]
    lines += ["compare a --plot compare.png", "list"]
    assert {"search", *(line.split()[0] for line in lines)} == {name for name in app if not name.startswith("-")}
    for line in lines:
        assert main(line.split()) == 0, (line, capsys.readouterr().err)
    assert Report.load("report.json").setup["device"] != "cpu"
    assert Report.load("report.json").clean_accuracy > 0.5
    assert main("inspect a --samples 8 --out host.json --device cpu".split()) == 0
    ours, host = (WeightStatistics.load(name).layers["linear"]["clean"] for name in ("laplace.json", "host.json"))
    assert ours.frobenius == pytest.approx(host.frobenius, rel=0.01)


def test_a_board_is_evaluated_for_an_export(device, board_run, tmp_path, capsys, monkeypatch):
    x = board_run[1].take(torch.arange(12))[0]
    wrong = (load_model(board_run[0].folder)(x / 255).argmax(1) + 1) % 10  # nothing survives, so the suite is quick
    monkeypatch.setattr(Board, "test_set", lambda *_: samples.Samples(x, wrong))
    words = ["export", str(board_run[0].folder), "--name", "A", "--out", str(tmp_path), "--device", device]
    assert main(words) == 0
    assert "would take about" in capsys.readouterr().out
    assert main([*words, "--evaluate"]) == 0
    assert json.loads((tmp_path / "model_info/cifar10/Linf/A.json").read_text())["autoattack_acc"] == "0.00"


@pytest.mark.parametrize(
    "changes",
    [
        {"awp": True},
        {"members": 2, "lotos": 0.1, "spectral_limit": 2},
        {"optimizer": "muon", "lr": 0.01},
        {"optimizer": "adamw", "lr": 0.01, "method": "nfgsm"},
    ],
)
def test_a_run_moves_from_the_cpu_to_the_device_and_back(changes, device, like_a_card, tiny, tmp_path):
    like_a_card()
    recipe = tiny(epochs=4, batch_size=32, **changes)
    stop = [lambda _: os.kill(os.getpid(), signal.SIGTERM)]  # it takes effect one update into the next epoch
    for place in ("cpu", device, "cpu"):
        with pytest.raises(KeyboardInterrupt):
            train(recipe, tmp_path, device=place, callbacks=stop, progress=False)
        assert ("not the default on cpu" in Run.open(tmp_path).shortcuts) == (place == "cpu")
    history = train(recipe, tmp_path, device=device, progress=False).history()
    assert [record["epoch"] for record in history] == [1, 2, 3, 4]
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")
def test_image_files_are_streamed_to_the_device(device, tiny, watched_updates, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "RESIDENT_BYTES", 0)
    recipe = tiny(data=str(write_images(tmp_path / "images")), crop=1, epochs=4)
    assert train(recipe, tmp_path / "run", device=device, progress=False).history()[-1]["accuracy"] > 0.6
    assert watched_updates


def test_an_older_card_stays_in_float32(simulated, device, like_a_card, tiny, tmp_path):
    like_a_card("Tesla T4", bfloat16=False)
    kinds = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, __: kinds.add(torch.is_autocast_enabled("sim"))
    ):
        run = train(tiny(epochs=1, amp=True), tmp_path, device=device, progress=False)
    assert kinds == {False}
    assert "bfloat16 attack, bfloat16 update (not native on Tesla T4)" in run.shortcuts


def test_a_card_tunes_and_uses_bfloat16_in_updates_only(simulated, device, like_a_card, tiny, tmp_path):
    like_a_card()
    seen = set()

    def note(module, _, output):
        if isinstance(module, torch.nn.Conv2d) and module.training:
            seen.add((output.dtype, torch.backends.cudnn.benchmark))

    with torch.nn.modules.module.register_module_forward_hook(note):
        run = train(tiny(epochs=1), tmp_path, device=device, progress=False)
    assert seen == {(torch.bfloat16, True)}
    assert not torch.backends.cudnn.benchmark
    assert "cuDNN autotuning" in run.shortcuts.partition("Off")[0]
