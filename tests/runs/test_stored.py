"""Files of each format version, as users have them. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from art_s2o import Report, evaluate, load_model
from art_s2o.cli import main
from art_s2o.data.sources import open_split
from art_s2o.recipes import load_recipe
from art_s2o.runs.folder import Run
from art_s2o.runs.targets import run_target, select
from art_s2o.runs.train import train
from art_s2o.search import SearchResult
from art_s2o.statistics import WeightStatistics

STORED = Path(__file__).parents[1] / "stored/v1"
(REPORT,) = STORED.glob("run/reports/*.json")


@pytest.mark.parametrize(
    ("kind", "path"),
    [(Report, REPORT), (WeightStatistics, STORED / "statistics.json"), (SearchResult, STORED / "search.json")],
)
def test_opens_whole(kind, path, tmp_path):
    kind.load(path).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(path.read_bytes())


def test_the_run_still_matches_its_report():
    stored = Report.load(REPORT)
    now = evaluate(load_model(STORED / "run"), open_split("digits", "test")[0].first(stored.samples), eps=0.05)
    assert now.correct.tolist() == stored.correct.tolist()
    assert all(now.setup[key] == stored.setup[key] for key in ("weights_fingerprint", "data_fingerprint"))


def test_the_run_exports_and_resumes(tmp_path):
    run = Run.open(shutil.copytree(STORED / "run", tmp_path / "run"))
    assert main(["compare", str(run.folder)]) == main(["export", str(run.folder), "--name", "Stored"]) == 0
    before = run.history()
    after = train(run.recipe.model_copy(update={"amp": None, "compile": None}), run.folder, progress=False).history()
    assert Run.open(run.folder).recipe == run.recipe
    assert (len(before), len(after), after[:2]) == (2, 3, before)


def test_a_run_of_format_2_knows_its_samples_and_resumes(tmp_path):
    stored = STORED.parent
    folder, data = shutil.copytree(stored / "v2/run", tmp_path / "run"), str(stored / "v1-own-data/photos")
    (report,) = map(Report.load, folder.glob("reports/*.json"))
    assert report.is_on(load_model(folder))
    target = run_target(folder, data=data)
    assert (target.chosen.selection.own, target.samples.y.tolist()) == (True, report.labels.tolist())
    with pytest.raises(ValueError, match="none is left"):
        select(open_split(data, "train")[0], False, None, [Run.open(folder)])
    assert len(train(load_recipe(folder, data=data), folder, progress=False).history()) == 2
