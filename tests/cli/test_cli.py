import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import blobs
from PIL import Image

from art_s2o import Report, demo
from art_s2o.cli import main
from art_s2o.runs import train as job
from art_s2o.runs.folder import Run


def train(recipe, out, **options):
    return job.train(recipe, out, device="cpu", progress=False, **options)


def command(*words):
    return main([str(word) for word in words])


def test_command_on_an_image_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, (image, label) in enumerate(zip(*blobs(90), strict=True)):
        (folder := tmp_path / "photos" / ["=cat", "<dog>", "emu"][label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).byte().permute(1, 2, 0).numpy()).save(folder / f"{index}.png")
    words = [
        "train",
        "cpu",
        "--data",
        "photos",
        "--epochs",
        2,
        "--batch-size",
        16,
        "--eps",
        "4/255",
        "--model-args.width",
        4,
    ]
    assert command(*words, "--dry-run") == 0
    assert "estimated time" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]
    assert command(*words, "--out", "run", "--no-flip", "--awp", "--tensorboard") == 0
    recipe = Run.open("run").recipe
    assert (recipe.eps, recipe.flip, recipe.awp, recipe.model_args, recipe.lr) == (
        4 / 255,
        False,
        True,
        {"width": 4},
        0.2,
    )
    assert command("evaluate", "run", "--attacks", "pgd", "fgsm", "--examples", "found.npz") == 0
    (path,) = (tmp_path / "run/reports").glob("*.json")
    assert str(Report.load(path)) in capsys.readouterr().out
    assert sorted(p.suffix for p in path.parent.iterdir()) == [".html", ".json"]
    assert np.load("found.npz")["x"].shape == (9, 3, 8, 8)
    assert command("evaluate", "run", "--transfer", "run") == 0
    assert "source \\ target" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["helpers:Awkward", "test_resnet"])
def test_command_evaluates_a_named_model(name, data, tmp_path):
    from art_s2o.models import create_model

    model = create_model(name, 3).eval()
    torch.save(getattr(model, "net", model).state_dict(), tmp_path / "w.pt")
    words = [
        "--weights",
        tmp_path / "w.pt",
        "--data",
        data,
        "--eps",
        "1/255",
        "--out",
        tmp_path / "r.json",
        "--no-curve",
    ]
    assert command("evaluate", name, *words, "--attacks", "fgsm") == 0
    test = np.load(data / "test.npz")
    correct = model(torch.from_numpy(test["x"]).permute(0, 3, 1, 2).contiguous() / 255).argmax(1).numpy() == test["y"]
    assert Report.load(tmp_path / "r.json").correct.tolist() == correct.tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train nope --out x", "neither a file nor"),
        ("train cpu --out x --epoch 3", "did you mean 'epochs'"),
        ("train cpu --out x --epochs 0", "epochs"),
        ("train cpu --out x --eps eight", "8/255"),
        ("train cpu --out x --data missing", "missing"),
        ("train digits --out x --eps 8", "spans the whole"),
        ("train digits --out x --optimizer nope", "optimizer"),
        ("train digits", "--out"),
        ("evaluate x", "not a run folder"),
        ("export x --name ../up", "ASCII letters"),
        ("compare x", "not a run folder"),
        ("train digits --out x --lotos 0.05", "two members or more"),
        ("train digits --out x --model robnet_small", "never published"),
        ("search search-cpu --out x --model small_cnn", "robnet_WIDTH_DEPTH_supernet"),
        ("search search-cpu --out x --data digits --max-parameters 10", "raise max_parameters"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command(*words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_heavy_packages_load_when_first_used():
    code = """
import sys
from art_s2o.cli import main
assert main(["train", "--help"]) == 0 and "torch" not in sys.modules
from art_s2o import S2ORegularizer, evaluate
assert not {"art", "timm", "matplotlib", "pyautoattack"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_demo(tmp_path, capsys):
    demo.main(tmp_path, epochs=2)
    output = capsys.readouterr().out
    assert all(words in output for words in ("undefended", "s2o", "belongs to no board"))
    assert list(tmp_path.glob("s2o/reports/*.html"))
    assert (tmp_path / "export/digits/Linf/Demo2027Digits.pt").exists()
