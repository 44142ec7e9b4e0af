import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped, blobs, cnn, same_weights

from art_s2o.network import Normalized, load_weights
from art_s2o.runs.targets import open_target


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


WEIGHTS, OTHER = (dict(cnn(seed=seed).state_dict()) for seed in (1, 2))


STATISTICS = {"new_mean": torch.tensor([0.4, 0.5, 0.6])[:, None, None], "new_std": torch.full((3, 1, 1), 0.2)}


@pytest.mark.parametrize(
    "saved",
    [
        {"state_dict": under("backbone._orig_mod.", WEIGHTS), "args": argparse.Namespace(out=Path("x"), mean=None)},
        {"net": WEIGHTS, "acc": np.float64(0.5), "losses": np.ones(3), "optimizer": {"state": {0: torch.ones(1)}}},
        {"student": under("module.", WEIGHTS) | {"n_averaged": torch.tensor(3)}},
        {"model": under("module.model.", WEIGHTS) | under("module.attacker.model.", WEIGHTS)},
    ],
)
def test_checkpoint_layouts(saved, tmp_path):
    torch.save(saved, tmp_path / "w.pt")
    assert same_weights(load_weights(cnn(), tmp_path / "w.pt"), WEIGHTS)


def test_two_different_networks(tmp_path):
    torch.save({"ema": OTHER, "state_dict": WEIGHTS}, path := tmp_path / "w.pt")
    with pytest.warns(UserWarning, match="w.pt#ema"):
        assert same_weights(load_weights(cnn(), path), WEIGHTS)
    assert same_weights(load_weights(cnn(), f"{path}#ema"), OTHER)
    torch.save({"student": OTHER, "teacher": WEIGHTS}, path)
    with pytest.raises(ValueError, match=r"w.pt#student, w.pt#teacher"):
        load_weights(cnn(), path)


@pytest.mark.parametrize(
    "saved",
    [
        {"model": under("model.", WEIGHTS) | under("normalizer.", STATISTICS)},
        under("1.", WEIGHTS) | {"0.mu": STATISTICS["new_mean"][None], "0.sigma": STATISTICS["new_std"][None]},
        {"state_dict": WEIGHTS, "args": argparse.Namespace(mean=(0.4, 0.5, 0.6), std=[0.2] * 3)},
    ],
)
def test_a_normaliser_is_applied_or_refused(saved, data, tmp_path):
    torch.save(saved, path := tmp_path / "w.pt")
    right, x = Normalized(cnn(seed=1), *STATISTICS.values()).eval(), blobs(4)[0]
    options = {"weights": str(path), "data": str(data), "eps": 0.01, "norm": None}
    torch.testing.assert_close(open_target("helpers:cnn", model_options={}, **options).model(x), right(x))
    with pytest.raises(ValueError, match="normalises its input"):
        open_target("helpers:cnn", model_options={"mean": [0.5], "std": [0.2]}, **options)
    with pytest.raises(ValueError, match="normalises its input"):
        load_weights(cnn(), path)


def test_nothing_else_is_dropped_or_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "trap"),)

    for saved, message in (
        (WEIGHTS | {"temperature": torch.ones(1)}, "no place for temperature"),
        ({"model": WEIGHTS, "args": argparse.Namespace(trap=Trap())}, "never unpickled"),
    ):
        torch.save(saved, tmp_path / "w.pt")
        with pytest.raises(ValueError, match=message):
            load_weights(cnn(), tmp_path / "w.pt")
    assert not (tmp_path / "trap").exists()


def test_a_model_that_normalises_itself_does_not_do_it_twice(tmp_path):
    torch.save({"model": under("net.", WEIGHTS), "mean": [0.4], "std": [0.2]}, path := tmp_path / "w.pt")
    model = Wrapped(cnn())
    model.mean, model.std = torch.tensor([0.4]), torch.tensor([0.2])
    assert load_weights(model, path, adopt=True) is model
    model.mean = torch.tensor([0.5])
    with pytest.raises(ValueError, match="inside the model"):
        load_weights(model, path, adopt=True)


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
