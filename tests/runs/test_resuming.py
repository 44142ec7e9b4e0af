"""An unfinished run goes on by the command that began it, whatever has changed in art_s2o since."""

import shutil

import pytest
from helpers import command

from art_s2o import recipes
from art_s2o.runs.train import train


def stop(_):
    raise KeyboardInterrupt


@pytest.fixture
def begun(data, tmp_path, monkeypatch):
    """A run of a user's file on a shipped recipe, which is then changed."""
    shipped = shutil.copytree(recipes._FOLDER, tmp_path / "shipped")
    monkeypatch.setattr(recipes, "_FOLDER", shipped)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(f"base: digits\ndata: {data}\nmax_iter: 1\n")
    train(recipes.load_recipe("mine.yaml", epochs=2), "whole", device="cpu", progress=False)
    with pytest.raises(KeyboardInterrupt):
        train(recipes.load_recipe("mine.yaml", epochs=2), "run", device="cpu", callbacks=[stop], progress=False)
    text = (shipped / "digits.yaml").read_text()
    (shipped / "digits.yaml").write_text(text.replace("lr: 0.1", "lr: 0.3\nawp: true").replace("width: 8", "width: 4"))
    return "train mine.yaml --epochs 2 --device cpu --no-progress --out"


def test_it_keeps_its_stored_settings(begun, tmp_path):
    assert "lr=0.1 and not 0.3" in command(f"{begun} run")
    assert (tmp_path / "run/last.safetensors").read_bytes() == (tmp_path / "whole/last.safetensors").read_bytes()


def test_what_the_user_gave_must_match(begun, tmp_path):
    assert "different run, with lr=0.1" in command(f"{begun} run --lr 0.3", fails=True)
    (tmp_path / "mine.yaml").write_text((tmp_path / "mine.yaml").read_text().replace("max_iter: 1", "max_iter: 2"))
    assert "different run, with max_iter=1" in command(f"{begun} run", fails=True)


def test_neither_another_recipe_nor_a_finished_run_is_taken_for_it(begun, data):
    assert "the recipe digits and not cpu" in command(f"train cpu --data {data} --epochs 2 --out run", fails=True)
    assert "different run" in command(f"{begun} whole", fails=True)
