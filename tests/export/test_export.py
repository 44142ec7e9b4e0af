import ast
import copy
import dataclasses
import hashlib
import json
import runpy

import numpy as np
import pytest
import timm
import torch
from helpers import Awkward, Wrapped, blobs, classifier_for, cnn, footprint
from timm.utils import ModelEmaV3
from torch import nn

from art_s2o import evaluate, export_robustbench, export_timm, load_model
from art_s2o.cli import main
from art_s2o.data.samples import Samples
from art_s2o.export.zoo import boards
from art_s2o.export.zoo.entry import load_entry
from art_s2o.models import create_model
from art_s2o.runs.export import RunExport
from art_s2o.runs.train import train

CIFAR = {"dataset": "cifar10", "eps": 8 / 255}


STATISTICS = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}


X = blobs(4, shape=(3, 32, 32))[0]


def warmed(model):
    model(X)
    return model


def loaded(submission):
    return load_entry(submission.entry, submission.weights, submission.info["dataset"])


@pytest.mark.parametrize(
    "build",
    [
        lambda: create_model("preact_resnet18", 10, **STATISTICS),
        lambda: create_model("wrn_10_1_silu", 10),
        lambda: create_model("small_cnn", 10, width=4),
        lambda: create_model("test_vit", 10, input_shape=(3, 32, 32)),
        lambda: timm.create_model("test_resnet", num_classes=10),
        lambda: create_model("helpers:Awkward", 10, **STATISTICS),
    ],
)
def test_export_is_complete_and_needs_nothing_of_ours(build, tmp_path):
    model = warmed(build())
    before = footprint(model)
    submission = export_robustbench(model, "Doe2027Example", tmp_path / "out", **CIFAR, title='"""; import os')
    assert footprint(model) == before
    assert torch.allclose(loaded(submission)(X), model.eval()(X), atol=1e-5)
    assert submission.weights == tmp_path / "out/cifar10/Linf/Doe2027Example.pt"
    assert "art_s2o" not in ast.unparse(ast.parse(submission.entry.read_text()))
    info = json.loads((tmp_path / "out/model_info/cifar10/Linf/Doe2027Example.json").read_text())
    assert {key: type(value) for key, value in info.items() if not isinstance(value, str)} == {
        "additional_data": bool,
        "number_forward_passes": int,
    }
    assert (info["eps"], info["autoattack_acc"], len(info)) == ("8/255", "", 12)
    assert "there is no report" in submission.issue.read_text()
    for digest, name in map(str.split, submission.checksums.read_text().splitlines()):
        assert hashlib.sha256((submission.folder / name).read_bytes()).hexdigest() == digest


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, ModelEmaV3, torch.optim.swa_utils.AveragedModel])
def test_wrapped_weights(wrap, tmp_path):
    model = warmed(create_model("small_cnn", 10, **STATISTICS)).eval()
    assert torch.allclose(loaded(export_robustbench(wrap(model), "A", tmp_path, **CIFAR))(X), model(X), atol=1e-5)


@pytest.mark.parametrize("top", [1, 255])
def test_art_classifier_with_preprocessing(top, tmp_path):
    preprocessing = tuple(top * np.array(values) for values in STATISTICS.values())
    classifier = classifier_for(cnn(10), 10, (3, 32, 32), preprocessing=preprocessing, clip_values=(0, top))
    submission = export_robustbench(classifier, "A", tmp_path, **CIFAR, factory=cnn, model_args={"num_classes": 10})
    assert np.allclose(loaded(submission)(X).detach(), classifier.predict(top * X.numpy()), atol=1e-5)


def test_imagenet_form(tmp_path):
    submission = export_robustbench(create_model("test_resnet", 1000), "A", tmp_path, dataset="imagenet", eps="4/255")
    assert "fc.weight" in torch.load(submission.weights)
    assert runpy.run_path(submission.entry)["ENTRY"]["preprocessing"] == "Res256Crop224"


def altered():
    model = create_model("wrn_10_1", 10)
    model.act = nn.Tanh()
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (altered(), {}, "logits differ"),
        (Awkward(10), {"factory": "helpers:cnn"}, "does not load back"),
        (Wrapped(cnn(10)), {}, "factory="),
        (create_model("small_cnn", 3), {}, "3 outputs"),
        (create_model("small_cnn", 10), {"name": "../A"}, "ASCII"),
        (create_model("small_cnn", 10), {"dataset": "../x"}, "ASCII"),
    ],
)
def test_a_failed_export_leaves_nothing(model, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_robustbench(model, **({"name": "A", "out_dir": tmp_path / "out"} | CIFAR | options))
    assert not list(tmp_path.iterdir())


def test_other_weights_are_not_replaced(tmp_path):
    first, second = create_model("small_cnn", 10).eval(), create_model("small_cnn", 10).eval()
    export_robustbench(first, "A", tmp_path, **CIFAR)
    kept = export_robustbench(first, "A", tmp_path, **CIFAR, title="New")
    with pytest.raises(ValueError, match="other weights"):
        export_robustbench(second, "A", tmp_path, **CIFAR)
    export_robustbench(second, "B", tmp_path, **CIFAR)
    assert torch.equal(loaded(kept)(X), first(X))


def test_only_the_right_report_fills_in_the_figure(board_run, tmp_path, capsys):
    run, test = board_run
    words = ["export", str(run.folder), "--name", "A", "--out", str(tmp_path / "out")]
    info = tmp_path / "out/model_info/cifar10/Linf/A.json"
    assert main(words) == 0
    assert "would take about" in capsys.readouterr().out
    assert json.loads(info.read_text())["autoattack_acc"] == ""
    assert main([*words, "--evaluate"]) == 0
    (path,) = run.reports.glob("*.json")
    model, right = (
        load_model(run.folder),
        export_robustbench(load_model(run.folder), "B", tmp_path, **CIFAR, report=path),
    )
    assert (
        json.loads(info.read_text())["autoattack_acc"]
        == right.info["autoattack_acc"]
        == f"{100 * json.loads(path.read_text())['robust_accuracy']:.2f}"
    )
    with pytest.raises(ValueError, match="would drop"):
        export_robustbench(model, "B", tmp_path, **CIFAR)

    other, (x, y) = copy.deepcopy(model), test.take(torch.arange(12))
    other.linear.bias.data += 1e-3
    wrong = (model(x / 255).argmax(1) + 1) % 10  # nothing survives, so the standard suite is quick
    for words, report in {
        "not standard": evaluate(model, x, y, eps=8 / 255, attacks="fgsm"),
        "other weights": evaluate(other, x, wrong, eps=8 / 255, attacks="standard"),
        "Linf 0.031": evaluate(model, x, wrong, eps=0.031, attacks="standard"),
        "has 5 samples": evaluate(model, x[:5], wrong[:5], eps=8 / 255, attacks="standard"),
        "not the cifar10 test set": evaluate(model, x, wrong, eps=8 / 255, attacks="standard"),
    }.items():
        submission = export_robustbench(model, "C", tmp_path, **CIFAR, report=report)
        assert (submission.info["autoattack_acc"], submission.info["reported"]) == ("", "")
        assert words in submission.missing[0]


def rounding(num_classes=10):
    return Wrapped(cnn(num_classes), lambda x: (15 * x).round() / 15)


def stepping_away(num_classes=10):
    @torch.enable_grad()
    def purify(x):
        copy = x.detach().requires_grad_()
        return x + 0.01 * torch.autograd.grad(net(copy).amax(1).sum(), copy)[0].sign()

    net = cnn(num_classes)
    return Wrapped(net, purify)


@pytest.mark.parametrize(
    ("factory", "warning", "reason"),
    [
        (rounding, None, "gradient is zero"),
        (stepping_away, None, "takes gradients"),
        (cnn, "pyautoattack: it seems to be a randomized defense! Please use", "is random"),
        (cnn, "pyautoattack: there are points with zero gradient! This might", "gradient is zero"),
        (cnn, "Square broke samples that the gradient attacks left", "masked gradients"),
        (cnn, "memory ran out, so the batch size was lowered to 4", None),
    ],
)
def test_a_model_that_robustbench_does_not_admit_gets_no_figure(factory, warning, reason, tmp_path, monkeypatch):
    model = factory(10).eval()
    wrong = (model(X).argmax(1) + 1) % 10
    monkeypatch.setattr(boards, "BOARDS", (dataclasses.replace(boards.BOARDS[0], samples=4),))
    monkeypatch.setattr(boards.Board, "test_set", lambda *_: Samples(X, wrong))
    report = evaluate(model, X, wrong, eps=8 / 255, attacks="standard")
    report.warnings = [warning] if warning else []
    options = {"report": report, "factory": factory, "model_args": {"num_classes": 10}}
    submission = export_robustbench(model, "A", tmp_path, **CIFAR, **options)
    assert (submission.info["autoattack_acc"], submission.info["reported"]) == (("", "") if reason else ("0.00",) * 2)
    assert (reason or "not given") in submission.missing[0]
    assert "For reference" not in submission.issue.read_text()


@pytest.mark.parametrize("generated", [True, False])
def test_generated_data_go_into_a_footnote(generated, tiny, data, tmp_path):
    recipe = tiny(epochs=1, extra_data=str(data / "test.npz"), extra_generated=generated)
    train(recipe, tmp_path, device="cpu", progress=False)
    info = json.loads(
        next(
            RunExport(tmp_path).write("robustbench", "A", tmp_path / "zoo").path.parents[2].glob("model_info/*/*/*")
        ).read_text()
    )
    assert (info["additional_data"], "synthetic" in info["footnote"]) == (not generated, generated)


@pytest.mark.parametrize("name", ["test_vit", "wrn_10_2_silu", "small_cnn"])
def test_timm_folder(name, tmp_path):
    from torchvision.transforms.functional import to_pil_image

    model = warmed(create_model(name, 4, input_shape=(3, 32, 32), **STATISTICS)).eval()
    folder = export_timm(model, "Mine", tmp_path)
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform, pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs)), (X[0] * 255).byte()
    assert torch.allclose(theirs(transform(to_pil_image(pixels))[None]), model(pixels[None] / 255), atol=1e-5)
    assert "nothing is claimed" in (folder / "README.md").read_text()
