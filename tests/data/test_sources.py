import numpy as np
import pytest
import torch
from helpers import blobs
from PIL import Image

from art_s2o.data import augment
from art_s2o.data.augment import crop_and_flip
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.samples import Samples
from art_s2o.data.sources import open_split
from art_s2o.threat import ThreatModel


def everything(samples):
    return samples.take(torch.arange(len(samples)))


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
