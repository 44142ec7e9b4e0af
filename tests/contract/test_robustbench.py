"""Against the real robustbench package: pip install '.[robustbench]' in an environment of its own."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs

from art_s2o import evaluate, evaluate_corruptions, export_robustbench
from art_s2o.adapters.robustbench import import_robustbench, load_zoo_model, register
from art_s2o.data.corruptions import CORRUPTIONS
from art_s2o.models import create_model

robustbench = import_robustbench()
X = blobs(4, shape=(3, 32, 32))[0]
STATISTICS = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}


@pytest.mark.parametrize(
    ("name", "dataset", "norm", "eps"),
    [
        ("preact_resnet18", "cifar10", "Linf", 8 / 255),
        ("wrn_16_2", "cifar10", "L2", 0.5),
        ("resnet18", "cifar100", "Linf", 8 / 255),
        ("resnet18", "imagenet", "Linf", 4 / 255),
        ("helpers:Awkward", "cifar10", "Linf", 8 / 255),
        ("small_cnn+robnet_2_3_33333131231113", "cifar10", "Linf", 8 / 255),
    ],
)
def test_load_model_gives_equal_logits(name, dataset, norm, eps, tmp_path):
    model = create_model(name, {"cifar10": 10, "cifar100": 100, "imagenet": 1000}[dataset], **STATISTICS)
    model(X)
    export_robustbench(model, "Doe2027Example", tmp_path, dataset=dataset, norm=norm, eps=eps)
    assert register(tmp_path) == ["Doe2027Example"]
    loaded = robustbench.load_model("Doe2027Example", tmp_path, dataset, norm)
    torch.testing.assert_close(loaded(X), model.eval()(X))


@pytest.mark.parametrize("name", ["preact_resnet18", "wrn_16_2"])
def test_the_zoo_class_that_the_submission_names_gives_equal_logits(name, tmp_path):
    from robustbench.model_zoo.architectures import resnet, wide_resnet

    model = create_model(name, 10)
    model(X)
    submission = export_robustbench(model, "Doe2027Example", tmp_path, dataset="cifar10", eps=8 / 255)
    theirs = eval(re.search("`(.*)`", submission.issue.read_text())[1], vars(resnet) | vars(wide_resnet))
    theirs.load_state_dict(torch.load(submission.weights))
    torch.testing.assert_close(theirs.eval()(X), model.eval()(X))


def test_a_zoo_model_loads_from_a_local_folder(tmp_path):
    with pytest.raises(ValueError, match="there is no file"):
        load_zoo_model("Rice2020Overfitting", tmp_path, norm="L2")
    theirs = robustbench.model_zoo.cifar10.l2["Rice2020Overfitting"]["model"]().eval()
    (tmp_path / "cifar10/L2").mkdir(parents=True)
    torch.save(theirs.state_dict(), tmp_path / "cifar10/L2/Rice2020Overfitting.pt")
    model = load_zoo_model("Rice2020Overfitting", tmp_path, norm="L2")
    assert evaluate(model, X, theirs(X).argmax(1), eps=0.5, norm="L2", attacks="fgsm").clean_accuracy == 1


def test_benchmark_agrees_with_the_standard_suite(tmp_path, monkeypatch):
    x, y = blobs(200, 10, (3, 32, 32))
    x = x.lerp(x.mean(0), torch.tensor([0.0, 0.85, 0.9, 0.97]).repeat(50)[:, None, None, None])
    model = create_model("mlp", 10, input_shape=(3, 32, 32), features=32)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(150):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    export_robustbench(model, "Doe2027Small", tmp_path, dataset="cifar10", eps=8 / 255)
    register(tmp_path)
    monkeypatch.setattr(robustbench.eval, "load_clean_dataset", lambda _, count, *__: (x[:count], y[:count]))
    loaded = robustbench.load_model("Doe2027Small", tmp_path, "cifar10", "Linf")
    theirs = robustbench.benchmark(loaded, 24, "cifar10", "Linf", eps=8 / 255, device=torch.device("cpu"))
    ours = evaluate(model, x[:24], y[:24], eps=8 / 255, attacks="standard")
    assert ours.standard
    assert 0 < ours.robust_accuracy < ours.clean_accuracy
    assert theirs == pytest.approx((ours.clean_accuracy, ours.robust_accuracy))


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = create_model("small_cnn", 10).eval()
    export_robustbench(model, "Doe2027Example", "runs/cpu/export", dataset="cifar10", eps=8 / 255)
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.S)
    (block,) = [block for block in blocks if "import_robustbench" in block]
    exec(block, names := {})
    torch.testing.assert_close(names["model"](X), model(X))


def test_an_entry_for_corruptions_loads(tmp_path):
    model = create_model("small_cnn", 10).eval()
    np.save(tmp_path / "labels.npy", np.zeros(5, int))
    np.save(tmp_path / "fog.npy", np.zeros((5, 32, 32, 3), np.uint8))
    export_robustbench(
        model, "Doe2027Fog", tmp_path / "zoo", dataset="cifar10", report=evaluate_corruptions(model, tmp_path)
    )
    register(tmp_path / "zoo")
    torch.testing.assert_close(
        robustbench.load_model("Doe2027Fog", tmp_path / "zoo", "cifar10", "corruptions")(X), model(X)
    )
    assert set(CORRUPTIONS) == set(robustbench.data.CORRUPTIONS)
