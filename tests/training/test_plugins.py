import copy
from contextlib import contextmanager

import pytest
import torch
from helpers import blobs, classifier_for, cnn, command
from torch.utils.data import DataLoader, TensorDataset

from art_s2o import AdversarialTrainerS2O
from art_s2o.runs.folder import Run
from art_s2o.runs.train import train
from art_s2o.training import Plugin, Settings

X, Y = blobs(32)


def trainer_with(*plugins, model=None, **options):
    options = {"eps": 0.05, "max_iter": 1, "alpha": 0, "seed": 0} | options
    return AdversarialTrainerS2O(classifier_for(model or cnn()), plugins=plugins, **options)


def fit(trainer, **options):
    trainer.fit(X, Y, **{"batch_size": 16, "nb_epochs": 1, "verbose": False} | options)
    return trainer


class Visits(Plugin):
    figures = ("visits",)

    class Settings(Settings):
        visit_weight: float = 0.5

    def start(self, x):
        self.visits = x.new_zeros(self.context.samples)

    def penalty(self, step, batch):
        self.visits[batch.ids] += 1
        batch.figures["visits"] = self.visits[batch.ids].mean()
        return self.settings.visit_weight * batch.figures["visits"] * batch.adversarial_logits.square().mean()


def test_hooks_run_in_the_stated_order():
    @contextmanager
    def noting(name):
        calls.append(f"<{name}")
        yield
        calls.append(f"{name}>")

    class Noting(Plugin):
        def around_step(self, step):
            return noting(f"step of {len(step.batches)}")

        def around_gradients(self, step):
            return noting(f"gradients of {len(step.batches)}")

        def penalty(self, step, batch):
            return calls.append("penalty") or 0

        def after_step(self, step):
            calls.append("after")

    calls = []
    fit(trainer_with(Noting, accumulate=2))
    assert calls == ["<step of 0", "<gradients of 2", "penalty", "penalty", "gradients of 2>", "step of 0>", "after"]


def test_a_penalty_adds_its_gradient():
    class Pull(Plugin):
        def penalty(self, step, batch):
            return 3 * self.context.model[-1].bias.sum()

    plain, pulled = (fit(trainer_with(*own), batch_size=32).classifier.model for own in ((), (Pull,)))
    torch.testing.assert_close(pulled[-1].bias, plain[-1].bias - 3 * 0.05)


@pytest.mark.parametrize("loader", [False, True])
def test_ids_are_the_rows_of_the_data(loader):
    class Checking(Plugin):
        def penalty(self, step, batch):
            assert torch.equal(batch.x, X[batch.ids])
            return seen.extend(batch.ids.tolist()) or 0

    seen, trainer = [], trainer_with(Checking)
    if loader:
        trainer.fit_generator(DataLoader(TensorDataset(X, Y, torch.arange(32)), 8, shuffle=True), 1, verbose=False)
    else:
        fit(trainer)
    assert sorted(seen) == list(range(32)) != seen


def test_the_average_is_the_plain_running_mean():
    class Following(Plugin):
        def start(self, x):
            self.mean = copy.deepcopy(self.context.model[-1].weight.detach()).double()

        def after_step(self, step):
            decay = min(0.3, (1 + step.number) / (10 + step.number))
            self.mean = decay * self.mean + (1 - decay) * self.context.model[-1].weight.detach()
            torch.testing.assert_close(self.context.average[-1].weight.double(), self.mean, atol=1e-6, rtol=0)
            means.append(self.mean)

    means = []
    model = fit(trainer_with(Following, average=0.3), batch_size=4).classifier.model
    torch.testing.assert_close(model[-1].weight.double(), means[7], atol=1e-6, rtol=0)


def test_its_settings_and_state_go_through_a_run(data, tiny, tmp_path):
    def stop(_):
        raise KeyboardInterrupt

    recipe = tiny(plugins="test_plugins:Visits", visit_weight="1e-2")
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path / "cut", device="cpu", callbacks=[stop], progress=False)
    cut, whole = (train(recipe, tmp_path / name, device="cpu", progress=False) for name in ("cut", "whole"))
    assert cut.weights("last").read_bytes() == whole.weights("last").read_bytes()
    assert [record["visits"] for record in cut.history()] == [1, 2, 3]
    line = f"train digits --data {data} --epochs 1 --plugins test_plugins:Visits --out {tmp_path}/flag --no-progress"
    command(f"{line} --visit-weight 0.25")
    assert Run.open(tmp_path / "flag").recipe.visit_weight == 0.25
    assert "visit_weight=0.25 and not 2" in command(f"{line} --visit-weight 2", fails=True)
    assert "did you mean 'visit_weight'" in command(f"{line} --visit-wieght 2", fails=True)


def test_mistakes_name_their_cause():
    class Clashing(Plugin):
        class Settings(Settings):
            awp: bool = True

    for plugin, options, message in (
        (Clashing, {}, "a setting already"),
        (int, {}, "no plug-in"),
        (Visits, {"visit_weight": "x"}, "visit_weight='x'"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer_with(plugin, **options)
