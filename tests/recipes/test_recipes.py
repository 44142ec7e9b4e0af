import pytest

from art_s2o import recipes
from art_s2o.recipes import load_recipe


def test_recipes(tmp_path):
    loaded = {name: recipes.load_recipe(name) for name in recipes.names()}
    assert [name for name, recipe in loaded.items() if not (recipe.eps and recipe.data)] == ["finetune", "table"]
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


@pytest.mark.parametrize("name", recipes.names())
def test_restating_any_setting_changes_nothing(name):
    recipe = load_recipe(name)
    assert [key for key, value in recipe.model_dump().items() if load_recipe(name, **{key: value}) != recipe] == []


@pytest.mark.parametrize(
    ("name", "changes", "wanted"),
    [
        ("cpu", {"eps": "4/255"}, {"eps_step": pytest.approx(3 / 255)}),
        ("cpu", {"eps": 0.5, "norm": 2}, {"eps_step": None}),
        ("cpu", {"method": "fast"}, {"eps_step": None}),
        ("cpu", {"method": "trades"}, {"eps_step": 6 / 255}),
        ("modern", {"method": "pgd"}, {"beta": None}),
        ("modern", {"extra_data": "real.npz"}, {"extra_generated": False}),
        ("lotos", {"model_args": {"width": 32}}, {"model_args": {"batch_norm": False, "width": 32}}),
        ("lotos", {"model": "mlp", "model_args": {"width": 32}}, {"model_args": {"width": 32}}),
        ("quick-gpu", {"model": "resnet18", "pretrained": True}, {"mean": None, "std": None}),
    ],
)
def test_what_follows(name, changes, wanted):
    assert load_recipe(name, **changes).model_dump(include=set(wanted)) == wanted


@pytest.mark.parametrize("changes", [{"norm": "L2"}, {"bounds": (-2, 2)}])
def test_a_radius_is_not_carried_into_other_units(changes):
    with pytest.raises(ValueError, match="give eps too"):
        load_recipe("cpu", **changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 70_000, "larger than 64 KiB"),
        ("mean: " + "[" * 1000 + "]" * 1000, "nested more than 10"),
        ("mean: [&a [1]" + ", *a" * 17 + "]", "more than 16 aliases"),
        ("model_args: &a {b: *a}", "contains itself"),
    ],
    ids=["size", "depth", "aliases", "circle"],
)
def test_the_limits_of_a_recipe(text, message, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_recipe(tmp_path / "r.yaml")
