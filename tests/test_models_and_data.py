import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import blobs, cnn, same_weights
from PIL import Image

from art_s2o import recipes
from art_s2o.data import augment
from art_s2o.data.augment import crop_and_flip
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.samples import Samples
from art_s2o.data.sources import open_split
from art_s2o.models import create_model
from art_s2o.network import load_weights
from art_s2o.threat import ThreatModel


def everything(samples):
    return samples.take(torch.arange(len(samples)))


@pytest.mark.parametrize(
    ("name", "count"), [("preact_resnet18", 11_172_170), ("wrn_34_10", 46_160_474), ("wrn_28_10_silu", 36_479_194)]
)
def test_parameter_counts_here_and_in_timm(name, count):
    with torch.device("meta"):
        for model in (create_model(name, num_classes=10), timm.create_model(name, num_classes=10)):
            assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize(
    "name", ["preact_resnet18", "WRN-16-2", "small_cnn", "mlp", "test_vit", "test_resnet", "helpers:Awkward"]
)
def test_models_fit_the_data(name):
    shape = (3 if ":" in name else 1, 64, 64)
    assert create_model(name, 7, input_shape=shape)(torch.rand(2, *shape)).shape == (2, 7)


def test_timm_models_normalise_their_own_input():
    model, x = create_model("resnet10t", 4).eval(), torch.rand(2, 3, 32, 32)
    assert torch.equal(
        model(x), model.net(torchvision.transforms.Normalize(*map(model.net.pretrained_cfg.get, ("mean", "std")))(x))
    )


@pytest.mark.parametrize(
    ("name", "message"), [("resnet", "unknown model"), ("wrn_11_2", "depth"), ("helpers:nope", "cannot import")]
)
def test_bad_model_names(name, message):
    with pytest.raises(ValueError, match=message):
        create_model(name, 3)


def test_weights_as_people_save_them(tmp_path):
    source, path = cnn(seed=1), tmp_path / "weights.pt"
    torch.save({"epoch": 3, "state_dict": {f"module._orig_mod.{k}": v for k, v in source.state_dict().items()}}, path)
    load_weights(model := cnn(), path)
    assert same_weights(model, source)
    with pytest.raises(ValueError, match="does not fit"):
        load_weights(cnn(4), path)
    torch.save(source, path)
    with pytest.raises(ValueError, match="never unpickled"):
        load_weights(model, path)


def test_each_sample_gets_its_own_crop_and_flip():
    image = torch.arange(1, 61, dtype=torch.uint8).reshape(1, 2, 5, 6)
    padded = torch.nn.functional.pad(image[0], (1,) * 4)
    crops = [padded[:, i : i + 5, j : j + 6] for i in range(3) for j in range(3)]
    expected = {str(crop.tolist()) for crop in crops} | {str(crop.flip(2).tolist()) for crop in crops}
    assert {str(x.tolist()) for x in crop_and_flip(image.expand(400, -1, -1, -1), 1, True)} == expected


def test_extra_data_take_their_share():
    own, extra = Samples(torch.zeros(40, 2), [0] * 40), Samples(torch.ones(500, 2), [1] * 500)
    batches = ShuffledBatches(own, 10, ThreatModel(0.1), torch.device("cpu"), extra=extra, extra_share=0.7)
    shards = list(batches.epoch(0, 0, 0))
    assert [int(shard.target.sum()) for shard in shards] == [7] * 4
    assert all(torch.equal(shard.x[:, 0].long(), shard.target) for shard in shards)


def test_npz_forms(tmp_path):
    x, y = blobs(12, shape=(1, 8, 8))
    pixels = (x * 255).byte().numpy()
    for arrays in (
        {"x": pixels, "y": y},
        {"x_train": pixels[:, 0], "y_train": y[:, None]},
        {"image": pixels.transpose(0, 2, 3, 1), "label": np.eye(3)[y]},
    ):
        np.savez(tmp_path / "train.npz", **arrays)
        found = everything(open_split(str(tmp_path), "train")[0])
        assert (found[0].tolist(), found[1].tolist()) == (pixels.tolist(), y.tolist())
    np.savez(tmp_path / "train.npz", pictures=pixels)
    with pytest.raises(ValueError, match=r"train\.npz.*pictures"):
        open_split(str(tmp_path), "train")


def test_image_folders_as_people_have_them(tmp_path):
    grey = Image.fromarray(np.tile(np.arange(0, 240, 30, dtype=np.uint8), (8, 1)))
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("train/ant", "train/bé e", "test/be\u0301 e", "train/.ipynb_checkpoints"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "Thumbs.db").write_text("x")
        (tmp_path / name / "._a.png").write_text("x")
        grey.save(tmp_path / name / "a b.PNG")
    folder = tmp_path / "train/ant"
    for mode, suffix in (("RGBA", "png"), ("P", "gif"), ("CMYK", "tiff")):
        grey.convert(mode).save(folder / f"{mode}.{suffix}")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(folder / "deep.png")
    grey.rotate(90).save(folder / "turned.png", exif=exif)
    grey.resize((8, 20), Image.Resampling.NEAREST).save(folder / "tall.png")
    train, classes = open_split(str(tmp_path), "train")
    x, y = everything(train)
    assert (classes, y.bincount().tolist()) == (["ant", "bé e"], [7, 1])
    assert (x == torch.tensor(np.asarray(grey))).all()
    assert open_split(str(tmp_path), "test")[0].y.tolist() == [1]
    (folder / "broken.jpg").write_text("x")
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        everything(open_split(str(tmp_path), "train")[0])


def test_named_sets_come_through_torchvision(tmp_path, monkeypatch):
    raw, pixels = (
        tmp_path / "FashionMNIST" / "raw",
        np.random.default_rng(0).integers(256, size=(4, 28, 28), dtype=np.uint8),
    )
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            np.array([2051, 4, 28, 28], ">i4").tobytes() + pixels.tobytes()
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(np.array([2049, 4], ">i4").tobytes() + bytes([3, 1, 4, 1]))
    monkeypatch.setenv("ART_S2O_DATA", str(tmp_path))
    samples, classes = open_split("Fashion-MNIST", "test")
    assert [part.tolist() for part in everything(samples)] == [pixels[:, None].tolist(), [3, 1, 4, 1]]
    assert len(classes) == 10
    assert [len(open_split("digits", split)[0]) for split in ("train", "test")] == [1437, 360]


def test_recipes(tmp_path):
    loaded = {name: recipes.load_recipe(name) for name in recipes.names()}
    assert all(recipe.eps and recipe.data for recipe in loaded.values())
    assert (loaded["madry-mnist"].eps, loaded["madry-mnist"].max_iter, loaded["madry-mnist"].eps_step) == (
        0.3,
        40,
        0.01,
    )
    assert (loaded["paper-at-svhn-l2"].eps_step, loaded["paper-at-svhn-l2"].lr) == (15 / 255, 0.01)
    assert [recipes.load_recipe("cpu", form=form).alpha for form in ("laplace", "soft-label")] == [0.75, None]
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"\xef\xbb\xbfbase: paper-at\r\neps: 4/255\r\nweight-decay: 1e-4\r\nnorm: linf\r\n")
    assert recipes.load_recipe(path, epochs=2) == loaded["paper-at"].model_copy(
        update={"eps": 4 / 255, "weight_decay": 1e-4, "epochs": 2}
    )
    for text, message in (
        ("epoch: 3", "did you mean 'epochs'"),
        ("lr: 1\nlr: 2", "twice"),
        ("base: mine.yaml", "own base"),
        ("lr: fast", "lr='fast'"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            recipes.load_recipe(path)


@pytest.mark.parametrize("padding", [0, 3])
def test_slicing_on_the_host_equals_the_gather_of_other_devices(padding, monkeypatch):
    def cropped():
        torch.manual_seed(0)
        return crop_and_flip(x, padding, True)

    x = torch.randint(256, (6, 3, 130, 110), dtype=torch.uint8)
    sliced = cropped()
    monkeypatch.setattr(augment, "_sliced", augment._gathered)
    assert torch.equal(sliced, cropped())
    assert not torch.equal(sliced, x)
