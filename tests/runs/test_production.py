"""From photos and a model of one's own to a file for production."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from helpers import Wrapped, blobs, classifier_for, cnn, command, write_images
from torch import nn
from torch.utils.data import DataLoader

from art_s2o import AdversarialTrainerS2O, Ensemble, Report, evaluate, load_model
from art_s2o.cli import main
from art_s2o.data.images import ImageFiles
from art_s2o.runs.folder import Run

SHORT = "--eps 2/255 --epochs 2 --min-epoch 96 --min-side 16"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "run"
    command(f"train finetune --data {photos} --model test_resnet --no-pretrained {SHORT} --out {folder}")
    return folder


def test_predictions_are_the_models(run, photos):
    assert (Run.open(run).recipe.batch_size, 1e-3 < Run.open(run).recipe.lr < 1e-2) == (32, True)
    assert "finished already" in command(
        f"train finetune --data {photos} --model test_resnet --no-pretrained {SHORT} --out {run}"
    )
    rows = list(csv.DictReader(command(f"predict {run} {photos} --format csv --batch-size 16").splitlines()))
    files = sorted(photos.glob("*/*.png"))
    confidences, outputs = (
        load_model(run)(ImageFiles(photos, files, (3, 8, 8)).decode(range(60)) / 255).softmax(1).max(1)
    )
    assert [(row["file"], row["class"]) for row in rows] == [
        (str(f), f"class{k}") for f, k in zip(files, outputs.tolist(), strict=True)
    ]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences.tolist(), abs=1e-4)
    assert "cannot read the image" in command(f"predict {run} {run}/run.json", fails=True)


def test_exports_take_raw_input_of_any_batch_size(run):
    for format in ("onnx", "pt2", "robustbench"):
        command(f"export {run} --name net --format {format}")
    x, extra = blobs(7)[0], {"class_names": ""}
    session = onnxruntime.InferenceSession(run / "export/net.onnx")
    for logits in (
        session.run(None, {"input": x.numpy()})[0],
        torch.export.load(run / "export/net.pt2", extra_files=extra).module()(x),
    ):
        torch.testing.assert_close(torch.as_tensor(logits), load_model(run)(x), atol=1e-4, rtol=1e-4)
    for names in (session.get_modelmeta().custom_metadata_map, extra):
        assert json.loads(names["class_names"]) == ["class0", "class1", "class2"]
    assert b"site-packages" not in (run / "export/net.onnx").read_bytes()
    assert "--overwrite" in command(f"export {run} --name net --format pt2", fails=True)


def test_fail_under_and_the_page(run, finished_run, tmp_path, monkeypatch):
    command(f"evaluate {finished_run.folder} --eps 0.2 --no-curve --out r.json")
    robust = Report.load("r.json").robust_accuracy
    words = ["evaluate", str(finished_run.folder), "--eps", "0.2", "--no-curve", "--out", "r.json", "--fail-under"]
    assert [main([*words, str(bar)]) for bar in (robust, robust + 0.001, 40)] == [0, 2, 1]
    monkeypatch.setattr("art_s2o.evaluation.fast._failures", lambda *_: ["no attack works"])
    assert main([*words[:3], "0.01", *words[4:], "0"]) == 2
    page = (tmp_path / "r.html").read_text()
    assert all(words in page for words in ("could not be measured", "architecture: small_cnn", "right on 33.3%"))


def test_a_hugging_face_model(photos, tmp_path):
    names = {"id2label": dict(enumerate(["other", "class2, second", "CLASS0", "one"]))}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    net = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes, **names))
    processor = transformers.ViTImageProcessor(
        size={"height": 8, "width": 8}, image_mean=[0.2, 0.4, 0.6], image_std=[0.3] * 3
    )
    for part in (net.eval(), processor):
        part.save_pretrained("my/vit")
    line = f"evaluate my/vit --data {photos} --eps 1/255 --attacks fgsm --no-curve --examples e.npz"
    assert "--label-map" in command(line, fails=True)
    command(f"{line} --eps 0 --label-map class1=one --out r.json".replace("--eps 1/255", ""))
    x, y = np.load("e.npz").values()
    assert set(y) == {1, 2, 3}
    logits = net(**processor(list((x * 255).round().astype(np.uint8)), return_tensors="pt")).logits
    assert Report.load("r.json").correct.tolist() == (logits.argmax(1).numpy() == y).tolist()
    command(f"train finetune --data {photos} --model my/vit {SHORT} --alpha 1 --out run")
    assert (Run.open("run").recipe.mean, Run.open("run").recipe.lr) == (pytest.approx([0.2, 0.4, 0.6]), 1e-4)
    assert "gives the model's logits" in command("export run --name vit")


def test_one_logit_and_batches_that_are_dictionaries():
    model, (x, y) = cnn(1), blobs(64, 2)
    loader = DataLoader([{"image": image, "label": label, "name": "a"} for image, label in zip(x, y, strict=True)], 16)
    trainer = AdversarialTrainerS2O(classifier_for(model, 2, loss=nn.BCEWithLogitsLoss()), eps=0.05, max_iter=2)
    trainer.fit_generator(loader, 4, verbose=False)
    assert trainer.predict(x).argmax(1).tolist() == y.tolist()
    padded = Wrapped(model, after=lambda z: torch.cat([0 * z, z], 1))
    reports = [
        evaluate(net, loader, eps=0.17) for net in (padded, Wrapped(model, after=lambda z: z[:, 0]), Ensemble([model]))
    ]
    assert (reports[0].clean_accuracy, reports[0].robust_accuracy < 1) == (1, True)
    assert reports[0].robust.tolist() == reports[1].robust.tolist() == reports[2].robust.tolist()
    with pytest.raises(ValueError, match="return the logit"):
        evaluate(Wrapped(model, after=lambda z: z.sigmoid().squeeze(1)), loader, eps=0.1)


def test_the_lists():
    assert all(name in command("list") for name in ("finetune", "apgd-t", "lean_resnet"))
