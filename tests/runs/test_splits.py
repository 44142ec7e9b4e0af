"""A sample is known by its content, and a run is never scored on one that it has seen."""

import json
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command, write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from art_s2o import Report, evaluate, load_model
from art_s2o.data import draws, identity, images, sources
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.samples import Samples
from art_s2o.data.sources import open_split
from art_s2o.runs.folder import Run
from art_s2o.runs.splits import used_by
from art_s2o.runs.targets import open_target, run_target
from art_s2o.runs.train import plan, train

PIXELS = np.random.default_rng(0).integers(256, size=(160, 8, 8, 3), dtype=np.uint8)
NUMBERS = {image.tobytes(): number for number, image in enumerate(PIXELS)}
FORMS = ("png", "bmp", "uint8", "float32", "float16")


def save(place, rows, form="png"):
    """Images of PIXELS, named by their place in ``rows``."""
    rows = np.array(rows)
    if form in ("png", "bmp"):
        for number, row in enumerate(rows):
            (place / str(row % 4)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(PIXELS[row]).save(place / f"{row % 4}/{number}.{form}")
        return str(place)
    x = PIXELS[rows] if form == "uint8" else (PIXELS[rows] / 255).astype(form).transpose(0, 3, 1, 2)
    np.savez(place.with_suffix(".npz"), x=x, y=rows % 4)
    return str(place.with_suffix(".npz"))


def numbers(samples):
    x = samples if torch.is_tensor(samples) else samples.take(torch.arange(len(samples)))[0]
    x = x if x.dtype == torch.uint8 else (255 * x.float()).round().byte()
    return [NUMBERS[image.numpy().tobytes()] for image in x.permute(0, 2, 3, 1)]


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    """A run on 100 images and 20 extra ones, and every image that training or validation really drew."""
    folder, drawn = tmp_path_factory.mktemp("watched"), set()

    def epoch(*arguments, plain=ShuffledBatches.epoch):
        for shard in plain(*arguments):
            drawn.update(numbers(shard.x))
            yield shard

    data, extra = save(folder / "photos", range(100)), save(folder / "extra", range(100, 120), "uint8")
    recipe = tiny(data=data, extra_data=extra, extra_share=0.2, flip=False, method="clean", epochs=4, validation_size=8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShuffledBatches, "epoch", epoch)
        run = train(recipe, folder / "run", device="cpu", progress=False)
    training, validation = map(numbers, used_by(run))
    assert drawn <= {*training, *range(100, 120)}
    assert not drawn & set(validation)
    return run, {*training, *validation, *range(100, 120)}


@given(rows=st.lists(st.integers(0, 159), min_size=1, max_size=60), form=st.sampled_from(FORMS))
@settings(max_examples=30)
def test_no_seen_sample_is_scored_however_the_data_are_moved_copied_or_shuffled(watched, rows, form):
    run, seen = watched
    with tempfile.TemporaryDirectory() as folder:
        place, unseen = save(Path(folder, "moved"), rows, form), [row for row in rows if row not in seen]
        if not unseen:
            with pytest.raises(ValueError, match=r"none is left.*--score-training-data"):
                run_target(run.folder, data=place)
            return
        target = run_target(run.folder, data=place)
        assert sorted(numbers(target.samples)) == sorted(unseen)
        assert target.chosen.selection.left_out == len(rows) - len(unseen)


@pytest.mark.parametrize("rows", [range(160), range(30, 100), [*range(100), *range(40)][::-1]])
def test_nor_when_its_own_folder_grows_or_shrinks(watched, rows, tmp_path):
    run = Run.open(shutil.copytree(watched[0].folder, tmp_path / "run"))
    run.recipe = run.recipe.model_copy(update={"data": save(tmp_path / "photos", rows)})
    run.write()
    scored = numbers(run_target(run.folder).samples)
    assert scored
    assert not set(scored) & watched[1]
    test = open_split(run.recipe.data, "test")[0]
    report = evaluate(load_model(run.folder), test, eps=0)
    assert numbers(report.adversarial) == scored
    assert any("left out" in warning for warning in report.warnings) == (len(scored) < len(test))


def test_the_report_counts_them_and_a_flag_scores_them(watched, tmp_path):
    run, seen = watched
    data, out = save(tmp_path / "all", range(160), "uint8"), tmp_path / "report.json"
    line = f"evaluate {run.folder} --data {data} --attacks fgsm --no-curve --out {out}"
    assert f"{len(seen)} samples that the run trained or validated on are left out" in command(line)
    assert Report.load(out).samples == 160 - len(seen)
    assert f"validated on {len(seen)} of these" in command(f"{line} --score-training-data")
    assert Report.load(out).samples == 160


def test_its_weights_file_and_its_successor_know_them_too(watched, tiny, tmp_path):
    run, seen = watched
    data = save(tmp_path / "all", range(160), "uint8")
    recipe = tiny(data=save(tmp_path / "new", range(60, 160), "uint8"), init_weights=str(run.folder), epochs=1)
    later = train(recipe, tmp_path / "later", device="cpu", progress=False)
    assert not set(numbers(used_by(later)[1])) & set(numbers(used_by(run)[0]))
    assert not set(numbers(run_target(later.folder, data=data).samples)) & seen
    options = {"weights": str(run.weights()), "data": data, "eps": 0.01, "norm": None, "model_options": {}}
    assert open_target("helpers:tiny_cnn", **options).chosen.selection.left_out == len(seen)


def test_a_benchmark_is_scored_whole_and_in_order_with_its_overlap_stated(watched, monkeypatch):
    rows = np.arange(130, 110, -1)
    monkeypatch.setattr(sources, "_named", lambda *_: (Samples(PIXELS[rows].transpose(0, 3, 1, 2), rows % 4), None))
    target = run_target(watched[0].folder, data="cifar10", samples=15)
    assert (numbers(target.samples), target.chosen.selection.overlap) == (rows[:15].tolist(), 4)
    command(f"evaluate {watched[0].folder} --data cifar10 --attacks fgsm --no-curve")
    assert "9 samples seen in training" in command(f"compare {watched[0].folder} --dataset cifar10 --no-published")


@given(st.permutations([*range(120), *range(20)]))
@settings(max_examples=5)
def test_the_held_out_tenth_is_stratified_and_ignores_order_and_storage(rows):
    with tempfile.TemporaryDirectory() as folder:
        plain = set(numbers(open_split(save(Path(folder, "plain"), range(120), "uint8"), "test")[0]))
        for form in ("png", "float32"):
            place = save(Path(folder, form), rows, form)
            training, test = (set(numbers(open_split(place, split)[0])) for split in ("train", "test"))
            assert (test, training) == (plain, set(range(120)) - plain)
    assert Counter(row % 4 for row in plain) == dict.fromkeys(range(4), 3)


def test_shuffled_data_give_the_same_run(tiny, tmp_path):
    first, second = (
        train(tiny(data=save(tmp_path / name, rows, "uint8"), epochs=1), tmp_path / name, device="cpu", progress=False)
        for name, rows in (("a", range(60)), ("b", range(59, -1, -1)))
    )
    assert first.weights().read_bytes() == second.weights().read_bytes()


def test_a_draw_from_sorted_data_has_each_class_in_proportion():
    samples = Samples(PIXELS, np.repeat([0, 1, 2], [80, 60, 20]))
    assert draws.fair_draw(samples, 16).y.bincount().tolist() == [8, 6, 2]


def test_identities_are_those_that_stored_runs_hold():
    grey = np.arange(16, dtype=np.uint8).reshape(1, 4, 4)
    same = [grey, grey.repeat(3, 0), grey / 255, grey.astype(np.float32), grey.astype(np.int64).ravel()]
    assert {identity.of_values(sample) for sample in same} == {identity.of_bytes(bytes(range(16)))}
    assert identity.of_bytes(b"") == int.from_bytes(bytes.fromhex("e3b0c44298fc1c14"), "little", signed=True)
    faint = np.random.default_rng(0).random((50, 20)) / 1e4
    assert len(set(map(identity.of_values, faint))) == 50


def test_another_decoder_does_not_hide_a_seen_file(watched, tmp_path, monkeypatch):
    moved = shutil.copytree(watched[0].recipe.data, tmp_path / "moved")
    monkeypatch.setattr(images, "_decode", lambda data, plain=images._decode: plain(data).point(lambda v: v ^ 1))
    assert run_target(watched[0].folder, data=str(moved)).chosen.selection.left_out == 90


def test_each_file_is_read_once_and_hashed_again_only_if_it_changes(tiny, tmp_path, monkeypatch):
    folder, reads = write_images(tmp_path / "images"), Counter()
    time.sleep(0.05)
    monkeypatch.setattr(Path, "read_bytes", lambda path, plain=Path.read_bytes: reads.update([path]) or plain(path))
    train(tiny(data=str(folder), epochs=1), tmp_path / "run", device="cpu", progress=False)
    assert [count for path, count in reads.items() if path.suffix == ".png"] == [1] * 60
    changed = folder / "class0/0.png"
    before = changed.stat()
    changed.write_bytes(changed.read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    reads.clear()
    open_split(str(folder), "train", (3, 8, 8))
    assert reads == {changed: 1}


@pytest.mark.parametrize("name", ["photos", "pool.npz"])
def test_a_run_of_format_1_keeps_its_split_until_its_data_change(name, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/v1-own-data", tmp_path / "stored")
    folder, data = stored / f"run-{Path(name).stem}", stored / name
    (report,) = map(Report.load, folder.glob("reports/*.json"))
    moved = run_target(folder, data=str(data))
    assert moved.samples.y.tolist() == report.labels.tolist()
    record = json.loads((folder / "run.json").read_bytes())
    (folder / "run.json").write_text(json.dumps(record | {"recipe": record["recipe"] | {"data": str(data)}}))
    assert f"{100 * report.clean_accuracy:.2f}" in command(f"compare {folder}")
    command(f"evaluate {folder} --attacks fgsm --no-curve --out {tmp_path}/now.json")
    assert Report.load(tmp_path / "now.json").setup["data_fingerprint"] == report.setup["data_fingerprint"]
    if data.is_dir():
        shutil.copy(next(data.glob("*/*.png")), data / "class0/new.png")
    else:
        np.savez(data, **{key: array[::-1] for key, array in np.load(data).items()})
    assert "Put them back as they were" in command(f"evaluate {folder}", fails=True)


def test_a_test_set_that_repeats_the_training_set_is_named_before_training(tiny, tmp_path):
    save(tmp_path / "photos/train", range(40))
    save(tmp_path / "photos/test", range(35, 45))
    with pytest.warns(UserWarning, match="5 of the 10 test samples"):
        plan(tiny(data=str(tmp_path / "photos")), torch.device("cpu"))


def test_a_class_that_is_new_to_the_first_weights_is_not_all_held_out():
    samples = Samples(PIXELS, np.repeat([0, 1], [140, 20]))
    held = draws.hold_out(samples, 5, avoid=samples.identities[:140])
    assert samples.y[held].tolist() == [1] * 4
