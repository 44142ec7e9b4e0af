import csv
import json
import shutil

import numpy as np
from helpers import blobs, write_npz

from art_s2o.cli import main
from art_s2o.runs.compare import compare
from art_s2o.runs.evaluate import evaluate_target
from art_s2o.runs.rows import shipped
from art_s2o.runs.targets import run_target
from art_s2o.runs.train import train

X = blobs(4, shape=(3, 32, 32))[0]


def test_published_entries_have_the_best_known_figure():
    rows = {(row.name, row.dataset): row for data in ("cifar10", "cifar100") for row in shipped(data, "Linf")}
    assert (rows["Gowal2021", "cifar10"].robust, rows["Wang2023", "cifar100"].robust) == ([58.50], [42.66])


def test_compare(tiny, tmp_path, capsys):
    data, reports = write_npz(tmp_path / "cifar10"), []
    for name, changes, samples in (
        ("=a_0", {}, None),
        ("=a_1", {"seed": 1}, None),
        ("b&c", {"alpha": 0}, None),
        ("d", {}, 10),
    ):
        train(tiny(data=str(data), epochs=1, lr=0.01, **changes), tmp_path / name, device="cpu", progress=False)
        reports.append(evaluate_target(run_target(tmp_path / name, samples=samples), ["fgsm"], device="cpu")[0])
    shutil.copytree(tmp_path / "=a_0", tmp_path / "=a_copy")
    runs = [str(tmp_path / name) for name in ("=a_0", "=a_1", "=a_copy", "b&c", "d")]
    assert main(["compare", *runs, "--format", "csv", "--plot", str(tmp_path / "plot.png")]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    clean = [100 * report.clean_accuracy for report in reports[:2]]
    assert (rows[0]["name"], rows[0]["seeds"], rows[0]["clean"]) == (
        "'=a_*",
        "2",
        f"{np.mean(clean):.2f}",
    )
    notes = {row["name"]: row["against the first row"].removeprefix("not comparable: ") for row in rows}
    assert [notes[name] for name in ("b&c", "d", "Rice2020", "Zhang2019")] == [
        "",
        "samples",
        "suite, samples",
        "suite, eps, samples",
    ]
    assert (tmp_path / "plot.png").stat().st_size > 1000
    assert r"b\&c" in compare(runs).table("latex")

    folder = tmp_path / "model_info/cifar10/Linf"
    folder.mkdir(parents=True)
    entry = {"dataset": "cifar10", "architecture": "X", "additional_data": False, "eps": "8/255", "clean_acc": "90.0"}
    (folder / "Weak.json").write_text(json.dumps(entry | {"autoattack_acc": "60.0", "external": "9.5"}))
    assert [(row.name, row.robust) for row in compare(runs, model_info=tmp_path / "model_info").published] == [
        ("Weak", [9.5])
    ]
