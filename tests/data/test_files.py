"""Data and checkpoints as people keep them give the clean result, or a message that names the cause."""

import os

import numpy as np
import pytest
import torch
from helpers import blobs, command
from PIL import Image
from torch.utils import data as loading

from art_s2o import Report, evaluate
from art_s2o.data.sources import Source, open_split

GREY = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)


def write(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(GREY, number)).save(root / name, "PNG")
    return str(root)


def layout(root, **counts):
    return write(root, *(f"{part}/{c}/{i}.png" for part, count in counts.items() for c in "ab" for i in range(count)))


@pytest.mark.parametrize(
    "counts",
    [
        {"Training": 3, "Testing": 1},
        {"TRAIN": 3, "valid": 1},
        {"seg_train": 3, "seg_test": 1},
        {"trainSet": 3, "Validation": 2, "test set": 1},
    ],
)
def test_split_folders(counts, tmp_path):
    parts = [open_split(layout(tmp_path, **counts), split) for split in ("train", "test")]
    assert [(len(samples), classes) for samples, classes in parts] == [(6, ["a", "b"]), (2, ["a", "b"])]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.png", "test/a/1.png", "testing/a/1.png"], "both test and testing"),
        (["train/a/1.png", "holdout/a/1.png"], "holdout beside train"),
        (["train/1.png", "test/1.png"], "no labels"),
        (["a/1.png", "b/1.heic"], None),
    ],
)
def test_unclear_folders(names, message, tmp_path):
    write(tmp_path, *names)
    if message is None:
        (tmp_path / names[1]).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=message or "1.heic.*format"):
        open_split(str(tmp_path), "train")


def test_classes_may_be_called_train_and_test(tmp_path):
    assert open_split(write(tmp_path, "train/1.png", "car/1.png", "test_tube/1.png"), "train")[1] == [
        "car",
        "test_tube",
        "train",
    ]


def test_numbered_folders(tmp_path):
    every = write(tmp_path / "every", *(f"{k}/1.png" for k in range(12)))
    assert open_split(every, "train")[1] == [str(k) for k in range(12)]
    some = write(tmp_path / "some", "03/1.png", "11/1.png")
    assert sorted(Source(some, outputs=12).to_evaluate().y.tolist()) == [3, 11]
    with pytest.raises(ValueError, match=r"1000 outputs.*2 classes"):
        Source(write(tmp_path / "named", "cat/1.png", "dog/1.png"), outputs=1000)


def test_every_image_is_read_or_named(tmp_path):
    write(tmp_path, "p/a/1.PNG", "p/a/2.jfif", "p/a/._1.png", "p/a/.thumbs/1.png", "p/.git/1.png", "store/1.png")
    os.symlink(tmp_path / "store", tmp_path / "p/a/more")
    os.symlink(tmp_path / "p", tmp_path / "p/a/circle")
    write(tmp_path, "p/loose.png", "p/a/bare", "p/a/notes.txt")
    with pytest.warns(UserWarning, match="2 of the files are not read.*bare"):
        assert len(Source(str(tmp_path / "p")).to_evaluate()) == 3


def decoded(image, path):
    path.parent.mkdir()
    image.save(path)
    return Source(str(path.parents[1])).to_evaluate().take(torch.arange(1))[0][0, 0].numpy()


@pytest.mark.parametrize(
    "image",
    [
        *(Image.fromarray(GREY).convert(mode) for mode in ("P", "CMYK", "RGBA", "LA")),
        Image.fromarray(GREY.astype(np.uint16) * 257),
        Image.fromarray(GREY.astype(np.float32) / 255),
        Image.fromarray(np.dstack([np.zeros((8, 8, 3), np.uint8), 255 - GREY])),
    ],
)
def test_each_mode_gives_the_picture(image, tmp_path):
    assert np.array_equal(decoded(image, tmp_path / "a/1.tif"), GREY)


@pytest.mark.parametrize(
    "pixels", [GREY.astype(np.uint16) * 16, GREY.astype(np.float32), np.dstack([np.full((8, 8), 255, np.uint8), GREY])]
)
def test_one_that_would_come_out_blank_is_refused(pixels, tmp_path):
    with pytest.raises(ValueError, match=r"1.tif: .*white"):
        decoded(Image.fromarray(pixels), tmp_path / "a/1.tif")


@pytest.mark.parametrize(
    "keys",
    ["x y x_test y_test", "X_train Y_train X_test Y_test", "train_images train_labels val_images val_labels"],
)
def test_arrays_with_a_test_set(keys, tmp_path):
    np.savez(tmp_path / "d.npz", **dict(zip(keys.split(), [*blobs(20), *blobs(5, seed=1)], strict=True)))
    assert [len(open_split(str(tmp_path / "d.npz"), split)[0]) for split in ("train", "test")] == [20, 5]


@pytest.mark.parametrize("keys", ["x y x_test", "x y x_train y_train", "arr_0 arr_1 arr_2 arr_3"])
def test_unclear_arrays(keys, tmp_path):
    np.savez(tmp_path / "d.npz", **dict(zip(keys.split(), blobs(20) * 2, strict=False)))
    with pytest.raises(ValueError, match="one array of inputs and one of labels"):
        open_split(str(tmp_path / "d.npz"), "train")


def test_a_folder_with_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layout(tmp_path / "digits", train=3, test=1)
    assert "Write ./digits" in command("train digits --dry-run", fails=True)
    assert open_split("./digits", "test")[1] == ["a", "b"]


@pytest.mark.parametrize(("model", "shape"), [("helpers:Sequential1d", [20, 5]), ("small_cnn", [1, 20, 5])])
def test_a_3d_array_goes_to_the_model_as_it_takes_it(model, shape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x=torch.rand(40, 20, 8 if model == "small_cnn" else 5), y=np.arange(40) % 3)
    command(f"train digits --data d.npz --model {model} --epochs 1 --max-iter 1 --no-progress --out run")
    command("evaluate run --attacks fgsm --no-curve --out report.json")
    assert Report.load("report.json").setup["sample_shape"][:-1] == shape[:-1]


def test_a_loader_keeps_its_own_ways(trained):
    class Inverting(loading.DataLoader):
        def __iter__(self):
            return ((1 - x, y) for x, y in super().__iter__())

    model, x, y = trained
    options, whole = {"eps": 0.01, "attacks": "fgsm"}, loading.TensorDataset(x, y)
    assert evaluate(model, Inverting(loading.TensorDataset(1 - x, y), 16), **options).clean_accuracy == 1
    for sampler in (loading.SequentialSampler(range(20)), loading.RandomSampler(whole, num_samples=20)):
        assert evaluate(model, loading.DataLoader(whole, 16, sampler=sampler), **options).samples == 20


def test_arrays_beside_the_images_are_not_taken_for_the_data(tmp_path):
    np.savez(tmp_path / "test_features.npz", x=np.ones((9, 4)), y=np.arange(9))
    assert len(open_split(layout(tmp_path, train=3, test=1), "test")[0]) == 2
