"""A report belongs to one pipeline and one data set, and nothing that a user has is lost."""

import json
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchattacks
from art.defences.preprocessor import preprocessor
from helpers import Wrapped, blobs, classifier_for, cnn, command, write_npz

from art_s2o import Report, evaluate, export_robustbench, load_model
from art_s2o.adapters.classifier import as_module
from art_s2o.export.formats import robustbench
from art_s2o.models import create_model
from art_s2o.network import fingerprint
from art_s2o.runs.folder import Run
from art_s2o.runs.train import train

QUICK = "--attacks fgsm --no-curve"


@pytest.fixture
def run(finished_run, tmp_path):
    return Run.open(shutil.copytree(finished_run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("reports")))


def test_the_fingerprint_covers_defences_and_preprocessing():
    class Rounding(preprocessor.PreprocessorPyTorch):
        def __init__(self, levels):
            super().__init__("cpu", is_fitted=True)
            self._levels = levels

        def forward(self, x, y=None):
            return (x * self._levels).round() / self._levels, y

    smoothing = [{"preprocessing_defences": [Rounding(levels)]} for levels in (3, 5, 5)]
    options = [{}, {"preprocessing": (0.5, 0.2)}, *smoothing]
    found = [fingerprint(as_module(classifier_for(cnn(), **own))) for own in options]
    assert len(set(found)) == 4
    assert found[-1] == found[-2]


@pytest.mark.parametrize(
    "defence", [lambda x: x + (x.round() - x).detach(), lambda x: torch.from_numpy(x.detach().numpy().round())]
)
def test_a_state_is_never_another_models(defence, trained, tmp_path):
    model, x, y = trained
    x, options = x.round(), {"eps": 0.4, "attacks": "pgd-5", "state": tmp_path}
    defended, plain = (evaluate(Wrapped(model, before), x, y, **options) for before in (defence, lambda x: x))
    assert plain.robust_accuracy < defended.robust_accuracy
    assert not defended.is_on(Wrapped(model))
    assert plain.is_on(Wrapped(model))


def test_a_state_is_checked_where_the_code_looks_the_same(trained, tmp_path):
    model, x, y = trained

    def coarse(levels):
        def before(x):
            return x + torch.from_numpy(np.round(x.detach().numpy() * levels) / levels - x.detach().numpy())

        return evaluate(Wrapped(model, before), x.round(), y, eps=0.4, attacks="pgd-5", state=tmp_path)

    first, second = coarse(1), coarse(255)
    assert first.setup["code_fingerprint"] == second.setup["code_fingerprint"]
    assert second.robust_accuracy < first.robust_accuracy


def test_a_peers_attack_is_recorded(trained, tmp_path):
    attacks = [torchattacks.PGD(trained[0], 0.1, steps=3), "art.ProjectedGradientDescent:max_iter=2", "pgd-4"]
    evaluate(*trained, eps=0.1, attacks=attacks).save(tmp_path / "report.json")
    setup = Report.load(tmp_path / "report.json").setup
    assert [own.get("steps", own.get("max_iter")) for own in setup["attack_settings"].values()] == [3, 2, 4]
    assert setup["versions"]["torchattacks"] == torchattacks.__version__


def test_only_a_report_on_the_runs_threat_and_test_set_speaks_for_it(run, data, tmp_path):
    np.savez(tmp_path / "other.npz", **dict(zip("xy", blobs(50, seed=7), strict=True)))
    for flags in (f"--data {tmp_path}/other.npz", f"--data {data}/train.npz --score-training-data", "--eps 0.001"):
        command(f"evaluate {run.folder} {QUICK} {flags}")
    evaluate(load_model(run.folder), *blobs(40, seed=8), eps="8/255").save(run.reports / "python.json")
    assert "has no report" in command(f"compare {run.folder}", fails=True)
    command(f"export {run.folder} --name none --format timm")
    assert "nothing is claimed" in (run.folder / "export/none/README.md").read_text()
    assert "Linf 0.001" in command(f"compare {run.folder} --eps 0.001")
    command(f"evaluate {run.folder} {QUICK} --data {shutil.copytree(data, tmp_path / 'moved')}")
    assert ",Linf 8/255,30," in command(f"compare {run.folder} --format csv")


def test_an_unfinished_run_says_so(run):
    run.finished = False
    run.write()
    for name, flags in (
        ("evaluate", QUICK),
        ("compare", ""),
        ("export", "--name A"),
        ("export", "--name a --format timm"),
    ):
        assert re.search("unfinished[)]|not finished", command(f"{name} {run.folder} {flags}"))
    assert "has not finished" in (run.folder / "export/a/README.md").read_text()


def test_first_weights_bring_their_normalisation_and_extra_data(tiny, tmp_path):
    extra = str(write_npz(tmp_path / "extra") / "test.npz")
    first = train(tiny(epochs=1, mean=[0.3], std=[0.1], extra_data=extra), tmp_path / "a", progress=False)
    second = train(tiny(epochs=1, init_weights=str(first.folder)), tmp_path / "b", progress=False)
    recipe = tiny(epochs=1, init_weights=str(second.weights()))
    third = train(recipe, tmp_path / "c", progress=False)
    assert (third.recipe.mean, third.recipe.std) == ([0.3], [0.1])
    with pytest.raises(ValueError, match=r"trained with mean=\[0.3\]"):
        train(tiny(init_weights=str(first.folder), mean=[0.5], std=[0.5]), tmp_path / "d")
    shutil.rmtree(second.folder)
    assert train(recipe, third.folder, progress=False).finished
    command(f"export {third.folder} --name A")
    assert json.loads((third.folder / "export/model_info/custom/Linf/A.json").read_bytes())["additional_data"]


@pytest.mark.parametrize("name", ["small_cnn", "timm.models:resnet18", "art_s2o.models.small:SmallCNN", "resnet200"])
def test_random_weights_are_refused(name, data):
    assert "weights" in command(f"evaluate {name} --data {data} --eps 0.01", fails=True)


def test_chance_and_normalised_input_are_pointed_out(trained):
    model, x, y = trained
    assert evaluate(model, x, y, eps="1/255").warnings == []
    assert "classes in another order" in evaluate(model, x, (y + 1) % 3, eps=0.01, attacks="fgsm").warnings[-1]
    with pytest.raises(ValueError, match="put the normalisation in the model") as refusal:
        evaluate(model, 4 * x - 2, y, eps="8/255")
    assert "bounds" not in str(refusal.value).partition("]. ")[2]
    assert "about 2/255" in evaluate(model, 4 * x - 2, y, eps="8/255", bounds=(-2, 2), attacks="fgsm").warnings[-1]


def test_a_second_export_keeps_what_was_filled_in(tmp_path):
    def export(model, **options):
        return export_robustbench(model, "A", tmp_path / "zoo", dataset="cifar10", eps="8/255", **options)

    def edit(path, old, new):
        path.write_text(path.read_text().replace(old, new, 1))

    model = create_model("small_cnn", 10, width=4)
    first = export(model, title="A *B*", code_url="https://example.org/a_b_", additional_data=True)
    edit(first.entry, '"gdrive_id": ""', '"gdrive_id": "1abc"')
    edit(first.model_info, '"venue": ""', '"venue": "Here", "external": "1.00"')
    edit(first.issue, "authors**: (missing)", "authors**: Me")
    edit(first.issue, "- [ ] The weights", "My note.\n- [x] The weights")
    second = export(model)
    wanted = {"name": "A *B*", "authors": "Me", "venue": "Here", "external": "1.00", "additional_data": True}
    assert {key: second.info[key] for key in wanted} == wanted
    assert '"gdrive_id": "1abc"' in second.entry.read_text()
    assert all(text in second.issue.read_text() for text in ("[x] The weights", r"example.org/a_b\_"))
    assert any("My note." in path.read_text() for path in second.edited)
    other = export(create_model("small_cnn", 10, width=4), overwrite=True)
    assert (other.info["name"], "external" in other.info, "1abc" in other.entry.read_text()) == ("A *B*", False, False)


def test_of_two_exports_at_once_one_is_refused(tmp_path, monkeypatch):
    inside, models = threading.Event(), [create_model("small_cnn", 10, width=4) for _ in range(2)]
    monkeypatch.setattr(robustbench, "_prove", lambda *_: inside.set() or threading.Event().wait(0.5))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(export_robustbench, models[0], "A", tmp_path / "zoo", dataset="cifar10", eps="8/255")
        inside.wait(60)
        with pytest.raises(ValueError, match="holds other weights"):
            export_robustbench(models[1], "A", tmp_path / "zoo", dataset="cifar10", eps="8/255")
    assert first.result().weights.exists()


def test_other_settings_never_replace_a_result(run):
    flags = ["", "--curve", "--seed 1", "--eps 0.03137", "--eps 0.031371", "--batch-size 2"]
    for flag in [*flags, ""]:
        command(f"evaluate {run.folder} --samples 4 --attacks fgsm {'' if 'curve' in flag else '--no-curve'} {flag}")
    assert len(list(run.reports.glob("*.json"))) == len(flags)
    for flag in ("", "--eps 0.01"):
        command(f"inspect {run.folder} --samples 8 {flag}")
    assert len(list(run.folder.glob("statistics-*.json"))) == 2


def damage(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 300] = bytes(len(content[middle : middle + 300]))
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [damage, lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["best.safetensors", "last.safetensors", "samples.safetensors", "metrics.jsonl"])
def test_a_damaged_result_is_named_and_restored(name, harm, run):
    path, before = run.folder / name, (run.folder / name).read_bytes()
    harm(path)
    if name.startswith(("best", "samples")):
        assert name in command(f"evaluate {run.folder} {QUICK}", fails=True)
    assert name in command(f"train {run.folder} --out {run.folder} --no-progress")
    assert path.read_bytes() == before


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tiny, finished_run, tmp_path):
    def stop(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tiny(), tmp_path / "run", device="cpu", callbacks=[stop], progress=False)
    run = Run.open(tmp_path / "run")
    damage(run.checkpoint)
    spare = Run.open(shutil.copytree(run.folder, tmp_path / "spare"))
    with pytest.warns(UserWarning, match="checkpoint.pt is damaged"):
        train(tiny(), run.folder, device="cpu", progress=False)
    assert run.weights("last").read_bytes() == finished_run.weights("last").read_bytes()
    damage(spare.previous_checkpoint)
    assert "no earlier one" in command(f"train {spare.folder} --out {spare.folder}", fails=True)
    (spare.folder / "run.json").write_text('{"format": "art_s2o run", "format_version": 2}')
    assert "run.json is damaged" in command(f"evaluate {spare.folder}", fails=True)


def test_an_edited_objective_is_another_run(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    source = "def loss(batch):\n    return batch.criterion(batch.adversarial_logits, batch.target), 0\n"
    line = f"train digits --data {data} --method edited:loss --epochs 1 --max-iter 1 --no-progress --out run"
    for text, words in ((source, "1 epochs"), (f"# a comment\n{source}", "nothing was trained")):
        (tmp_path / "edited.py").write_text(text)
        assert words in command(line)
    (tmp_path / "edited.py").write_text(source.replace(", 0", ", 1"))
    assert "has been edited" in command(line, fails=True)
    del sys.modules["edited"]
