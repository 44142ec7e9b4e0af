"""Tables, unions, saved examples and corruptions through the command."""

import json
import re

import numpy as np
import pytest
import torch
from helpers import command, write_images
from PIL import Image
from sklearn.datasets import load_wine

from art_s2o import Report, evaluate_corruptions, load_model
from art_s2o.data.corruptions import CORRUPTIONS
from art_s2o.data.sources import open_split
from art_s2o.evaluation.grid import snap
from art_s2o.runs.folder import Run
from art_s2o.threat import ThreatModel


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_table_by_its_columns(tmp_path):
    frame = load_wine(as_frame=True).frame
    frame.to_csv("wine.csv")
    (tmp_path / "wine.yaml").write_text(
        "base: table\ndata: wine.csv\nepochs: 2\nmin_epoch: 400\neps: {proline: 300, magnesium: 9, hue: 0.3, ash: 1}\n"
        "bounds: {proline: [0, .inf], hue: [0.48, 1.71]}\nmask: {ash: false}\n"
    )
    command("train wine.yaml --out run")
    assert "had finished already" in command("train wine.yaml --out run")
    assert "Linf up to 300 on 3 of 13 entries" in command("evaluate run --examples e.npz")
    report, x = Report.load(next((tmp_path / "run/reports").glob("*.json"))), open_split("wine.csv", "test")[0]
    assert report.clean_accuracy > report.robust_accuracy > 0.5
    examples = np.load("e.npz")["x"]
    moved = dict(zip(frame, abs(examples - x.take(torch.arange(len(x)))[0].numpy()).max(0), strict=False))
    assert {name: float(size) for name, size in moved.items() if size} == pytest.approx(
        {"proline": 300, "magnesium": 9, "hue": 0.3}, rel=0.4
    )
    assert (examples[:, [4, 12]] % 1 == 0).all()
    assert "3 of 13" in command("compare run")
    assert "L2 5 on 1 of 13" in command("evaluate run --eps 5 --norm L2 --mask alcohol")
    assert "unknown column 'prolin'" in command("evaluate run --eps prolin=3", fails=True)
    assert "no board has the threat" in command("export run --name a", fails=True)
    frame.drop(columns="target").iloc[[0, 177], ::-1].to_csv("new.csv", sep=";", decimal=",", index=False)
    answers = json.loads(command("predict run new.csv --format json"))
    assert [(answer["file"], answer["class"]) for answer in answers] == [("new.csv:2", "0"), ("new.csv:3", "2")]
    command("inspect run --samples 32")
    assert "(any, 13)" in command("export run --name a --format pt2")


def test_a_union_and_a_mask_as_flags(data):
    np.save("patch.npy", np.tri(8))
    train = f"train cpu --data {data} --epochs 1 --model-args.width 4 --eps Linf=8/255,L1=2 --mask patch.npy --out run"
    command(train)
    assert Run.open("run").recipe.eps_step is None
    assert "different run" in command(train.replace("L1=2", "L1=3"), fails=True)
    assert re.search("L1 2 on 36 of 64.*\n *worst case", command("evaluate run"))
    assert "has no report" in command("compare run --eps 8/255", fails=True)


@pytest.mark.parametrize(("norm", "eps", "order"), [("Linf", 0.23, np.inf), ("L2", 2.2, 2), ("L1", 16, 1)])
def test_examples_survive_as_png_files(tmp_path, norm, eps, order):
    write_images(tmp_path / "photos", 200)
    command("train cpu --data photos --epochs 2 --batch-size 16 --model-args.width 4 --method clean --out run")
    printed = command(f"evaluate run --norm {norm} --eps {eps} --examples found --out report.json --no-curve")
    report, test = Report.load("report.json"), open_split("photos", "test")[0]
    files = sorted((tmp_path / "found").glob("*/*.png"), key=lambda path: path.name)
    read = torch.tensor(np.stack([np.asarray(Image.open(path)) for path in files])).permute(0, 3, 1, 2) / 255
    x, y = test.take(torch.arange(len(test)))
    assert torch.linalg.vector_norm((read - x / 255).flatten(1), order, dim=1).max() <= eps * (1 + 1e-5)
    survivors, broken = (
        int(((load_model("run")(read).argmax(1) != y) & report.correct).sum()),
        int((report.correct & ~report.robust).sum()),
    )
    assert f"{survivors} of the {broken} examples still fool" in printed
    assert survivors >= 0.9 * broken > 2
    assert re.fullmatch(r"class\d/\d+.png", report.examples[0]["file"])
    assert "neither empty" in command("evaluate run --examples photos", fails=True)


def test_rounding_never_leaves_the_ball():
    x, threat = torch.randint(256, (50, 300)) / 255, ThreatModel(0.05, "L2")
    points = snap(threat, torch.tensor(255.0), x, threat.around(x).corner())
    assert torch.equal(points, (points * 255).round() / 255)
    assert (((points - x).norm(dim=1) - 0.04).abs() <= 0.01001).all()


def test_corruptions(board_run, tmp_path):
    run, test = board_run
    (x, y), folder, random = test.take(torch.arange(12)), tmp_path / "CIFAR-10-C", np.random.default_rng(0)
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(y.numpy().astype(np.uint8), 5))
    model, expected = load_model(run.folder), {}
    for name in CORRUPTIONS:
        images = (x.repeat(5, 1, 1, 1).numpy() + random.normal(0, 80, (60, 3, 32, 32))).clip(0, 255).astype(np.uint8)
        np.save(folder / f"{name}.npy", images.transpose(0, 2, 3, 1))
        expected[name] = (model(torch.tensor(images) / 255).argmax(1).reshape(5, 12) == y).double().mean(1).tolist()
    assert evaluate_corruptions(model, tmp_path, batch_size=5).accuracy == expected

    def exported():
        printed = command(f"export {run.folder} --name C --corruptions {folder} --out zoo --overwrite")
        return printed, json.loads((tmp_path / "zoo/model_info/cifar10/corruptions/C.json").read_text())

    info, clean = exported()[1], (model(x / 255).argmax(1) == y).double().mean()
    assert (info["corruptions_acc"], info["clean_acc"], info["eps"]) == (
        f"{100 * np.mean(list(expected.values())):.2f}",
        f"{100 * clean:.2f}",
        None,
    )
    (folder / "fog.npy").unlink()
    assert "for lack of fog" in command(f"evaluate {run.folder} --corruptions {folder}")
    printed, info = exported()
    assert ("lacks fog" in printed, info["corruptions_acc"]) == (True, "")
    np.save(folder / "fog.npy", np.zeros((60, 32, 32, 3), np.float32))
    assert "fog.npy holds float32" in command(f"evaluate {run.folder} --corruptions {folder}", fails=True)
