import safetensors
import torch

from art_s2o.support import store


def test_weights_that_training_replaces_meanwhile_are_not_damaged(tmp_path, monkeypatch):
    path, open_file = tmp_path / "last.safetensors", safetensors.safe_open
    store.write_weights(path, {"weight": torch.zeros(3)})

    def after_another_epoch(*arguments):
        store.write_weights(path, {"weight": torch.ones(3)})
        return open_file(*arguments)

    monkeypatch.setattr(safetensors, "safe_open", after_another_epoch)
    assert store.read_state(path)["weight"].tolist() == [1, 1, 1]
