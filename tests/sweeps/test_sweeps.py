import csv
import shlex

import numpy as np
import pytest
from helpers import command
from scipy import stats

from art_s2o import Report
from art_s2o.runs.folder import Run

METHOD = """
def scaled(batch, factor=1):
    if factor < 0:
        raise ValueError("the factor is negative")
    return factor * batch.criterion(batch.adversarial_logits, batch.target), 0
"""
SWEEP = """
base: cpu
method: sweep_method:scaled
model_args: {width: 4, features: 16}
epochs: 3
batch_size: 16
lr: 0.03
validation_steps: 1
grid: {method_args.factor: [FACTORS]}
seeds: [SEEDS]
evaluate: {attacks: [fast], weights: last, validation: true}
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep_method.py").write_text(METHOD)

    def write(factors, seeds):
        (tmp_path / "s.yaml").write_text(SWEEP.replace("FACTORS", factors).replace("SEEDS", seeds))
        return f"sweep s.yaml --out 'my study' --data {data}"

    return write


def test_printed_jobs_and_their_comparison(sweep, tmp_path):
    line = sweep("0.001, 3", "0, 1, 2")
    jobs = command(f"{line} --print-jobs --devices cpu").splitlines()
    for part in " && ".join(jobs).split(" && "):
        command(part.removeprefix("art-s2o "))
    assert (len(jobs), command(f"{line} --print-jobs")) == (6, "")
    runs = sorted((tmp_path / "my study").glob("factor*"))
    assert Run.open(runs[-1]).recipe.method_args == {"factor": 3}
    named = shlex.join(map(str, runs))
    assert "has no report" in command(f"compare {named} --weights last", fails=True)
    table = command(f"compare {named} --weights last --validation --format csv --against '{runs[-1]}'")
    first, second = csv.DictReader(table.splitlines())
    assert (first["method_args.factor"], second["method_args.factor"], second["paired by"]) == ("3", "0.001", "seed")
    weak, strong = np.reshape(
        [100 * Report.load(next(run.glob("reports/*.json"))).robust_accuracy for run in runs], (2, 3)
    )
    interval = stats.ttest_rel(weak, strong).confidence_interval()
    found = [float(second[f"robust difference{end}"]) for end in ("", " low", " high")]
    assert found == pytest.approx([(weak - strong).mean(), *interval], abs=0.006)
    assert found[0] < 0
    assert command(f"evaluate {shlex.join(map(str, runs[:2]))} --attacks fgsm --no-curve").count("Report: ") == 2


def test_a_sweep_goes_on_past_a_failed_run(sweep):
    printed = command(f"{sweep('-1, 1', '0')} --processes 2", fails=True)
    assert all(words in printed for words in ("the factor is negative", "factor=1,seed=0: done", "1 of 2 jobs failed"))
    assert "done" not in command(sweep("1", "0"))


def test_mistakes_show_before_any_job(sweep, tmp_path, data):
    line = sweep("1, 1", "0")
    assert "share a folder" in command(line, fails=True)
    (tmp_path / "s.yaml").write_text("base: cpu\ngrid: {alpa: [0, 1]}\n")
    assert "did you mean 'alpha'" in command(line, fails=True)
    assert not (tmp_path / "my study").exists()
    train = f"train cpu --data {data} --method sweep_method:scaled --out run --method-args"
    assert "unexpected keyword argument 'facto'" in command(f"{train}.facto 2", fails=True)
    assert "the factor is negative" in command(f"{train}.factor=-2", fails=True)


def test_madrys_experiments(tmp_path, data):
    shared = f"--data {data} --out {tmp_path} --epochs 3 --batch-size 16 --lr 0.01 --max-iter 2 --eps 0.12"
    command(f"capacity {shared} --widths 4 --samples 12")
    natural, _, robust = csv.DictReader((tmp_path / "capacity.csv").read_text().splitlines())
    assert float(natural["clean"]) > float(natural["PGD"]) == float(natural["from natural"])
    assert float(robust["fast"]) > float(natural["fast"])
    command(f"restarts {shared} --starts 8 --samples 2")
    losses = [float(row["mean loss"]) for row in csv.DictReader((tmp_path / "restarts.csv").read_text().splitlines())]
    assert sum(losses[:2]) > sum(losses[2:])
    assert len(list(tmp_path.glob("*.png"))) == 2
