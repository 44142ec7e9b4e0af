"""What a user did not touch stays as it was. What depends on a change follows it, or is refused."""

import numpy as np
import pytest
import torch
import torchattacks
from helpers import Wrapped, blobs, classifier_for, cnn, same_weights
from timm.scheduler import CosineLRScheduler
from torch.utils.data import DataLoader, TensorDataset

from art_s2o import AdversarialTrainerS2O
from art_s2o.attacks import MIFGSM, PGD, MarginPGD
from art_s2o.models import create_model
from art_s2o.runs.train import train
from art_s2o.support.errors import NonFiniteLoss
from art_s2o.training import Objective


def trainer_of(*attack, model=None, lr=0.05, **options):
    options = ({} if attack else {"eps": 0.05, "max_iter": 2}) | options
    return AdversarialTrainerS2O(classifier_for(model or cnn(), lr=lr), *attack, seed=0, **options)


def fit(trainer, **options):
    trainer.fit(*blobs(32), **{"batch_size": 16, "nb_epochs": 1, "verbose": False} | options)
    return trainer.classifier.model


def test_trades_raises_its_own_term_with_our_attacks():
    by_numbers = fit(trainer_of(method="trades", max_iter=3, eps_step=0.02))
    options = {"steps": 3, "step_size": 0.02}
    assert same_weights(fit(trainer_of(PGD(0.05, **options), method="trades")), by_numbers)
    assert not same_weights(fit(trainer_of(MIFGSM(0.05, **options), method="trades")), by_numbers)
    with pytest.raises(ValueError, match="its own loss"):
        trainer_of(MarginPGD(0.05), method="trades")


def test_eps_factor_widens_an_attack_object_or_is_refused():
    def reach(batch):
        reached.append(float((batch.x_adv - batch.x).abs().max()))
        return batch.criterion(batch.adversarial_logits, batch.target), 0

    reached = []
    fit(trainer_of(PGD(0.05, steps=2), method=reach, eps_factor=2))
    assert reached == pytest.approx([0.1, 0.1], abs=1e-6)
    with pytest.raises(ValueError, match="eps_factor"):
        trainer_of(torchattacks.PGD(cnn(), 0.05), eps_factor=2)


def test_a_new_scheduler_starts_anew_and_an_old_one_goes_on():
    trainer = trainer_of()
    fit(trainer, nb_epochs=3, scheduler=CosineLRScheduler(trainer.classifier.optimizer, 3))
    scheduler = CosineLRScheduler(trainer.classifier.optimizer, 3)
    for _ in range(3):
        fit(trainer, scheduler=scheduler)
    assert [record["lr"] for record in trainer.history] == pytest.approx([0.05, 0.0375, 0.0125] * 2)
    for spent in (scheduler, None):
        with pytest.raises(ValueError, match="learning rate of 0"):
            fit(trainer, scheduler=spent)


def test_a_lower_rate_cures_a_non_finite_loss():
    trainer = trainer_of(lr=1e30, average=0.5)
    with pytest.raises(NonFiniteLoss):
        fit(trainer, nb_epochs=3)
    trainer.classifier.optimizer.param_groups[0]["lr"] = 1e-3
    assert all(parameter.abs().max() < 10 for parameter in fit(trainer).parameters())


class Remembering(Objective):
    def __init__(self):
        self.calls, self.mean = 0, torch.zeros(3)

    def __call__(self, batch):
        self.calls, self.mean = self.calls + 1, (self.mean + batch.adversarial_logits.detach().mean(0)) / 2
        return super().__call__(batch)[0], (batch.adversarial_logits - self.mean).square().mean() / self.calls


class Counting:
    calls = 0

    def __call__(self, batch):
        self.calls += 1
        return batch.criterion(batch.adversarial_logits, batch.target) / self.calls, 0


@pytest.mark.parametrize("name", ["Remembering", "Counting"])
def test_an_objective_keeps_its_state_on_resume(name, tiny, tmp_path):
    def stop(_):
        raise KeyboardInterrupt

    recipe = tiny(method=f"test_settings:{name}", epochs=2, train_size=32)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path / "cut", device="cpu", callbacks=[stop], progress=False)
    cut, whole = (train(recipe, tmp_path / name, device="cpu", progress=False) for name in ("cut", "whole"))
    assert cut.weights("last").read_bytes() == whole.weights("last").read_bytes()


@pytest.mark.parametrize(("answer", "epochs"), [(np.True_, 1), (torch.tensor(True), 1), (np.False_, 2), (1, 2)])
def test_what_stops_training(answer, epochs):
    fit(trainer := trainer_of(), nb_epochs=2, callbacks=[lambda _: answer])
    assert len(trainer.history) == epochs


def test_a_loaders_last_sample_is_trained_on():
    def note(batch):
        seen.extend(batch.x)
        return batch.criterion(batch.adversarial_logits, batch.target), 0

    seen, (x, y) = [], blobs(17)
    trainer = trainer_of(model=create_model("small_cnn", 3, input_shape=(3, 8, 8), width=4), method=note)
    trainer.fit_generator(DataLoader(TensorDataset(x, y), 16), nb_epochs=1, verbose=False)
    assert torch.equal(seen[-1], x[-1])


def test_predict_takes_logits_in_a_dictionary():
    net, x = cnn().eval(), blobs(4)[0]
    predicted = trainer_of(model=Wrapped(net, after=lambda z: {"logits": z})).predict(x.numpy())
    np.testing.assert_allclose(predicted, net(x).detach(), atol=1e-6)
