"""Each shortcut of training against the plain path."""

import copy

import pytest
import torch
from helpers import blobs, classifier_for
from torch import nn
from torch.nn.functional import cross_entropy

from art_s2o import AdversarialTrainerS2O
from art_s2o.attacks import BIM, descent, losses
from art_s2o.models import create_model
from art_s2o.network import Prepared, frozen
from art_s2o.threat import ThreatModel
from art_s2o.training import cpu
from art_s2o.training.recompute import recomputed_activations

X, Y = blobs(24, shape=(3, 32, 32), noise=0.3)


def trainer_for(model, attack=None, **options):
    trainer = AdversarialTrainerS2O(classifier_for(model, shape=X.shape[1:], lr=0.01), attack, seed=0, **options)
    trainer.fit(X, Y, batch_size=12, nb_epochs=1, verbose=False)
    return trainer


@pytest.fixture
def with_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


@pytest.mark.parametrize("name", ["small_cnn", "wrn_10_1"])
def test_recomputed_activations_give_the_same_gradients(name):
    model, x = create_model(name, 3).double(), X[:6].double()
    plain = torch.autograd.grad(cross_entropy(model(x), Y[:6]), list(model.parameters()))
    with recomputed_activations():
        loss = cross_entropy(model(x), Y[:6])
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), plain)


@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm1d(4)])
def test_a_change_in_place_is_still_noticed(norm):
    with recomputed_activations():
        active = norm(nn.Linear(4, 4)(torch.rand(5, 4))).relu()
        loss = active.square().sum()
    active.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_pieces_and_lone_batch_norms_give_the_plain_gradient():
    model, x = create_model("wrn_10_1", 3).double(), X.double()
    model(x)
    with frozen(model):
        prepared = Prepared(model, x)
        assert prepared.folds == sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())
        assert cpu.largest_activation(prepared, x) == 16 * 32 * 32 * 8
        ours = cpu.in_pieces(2**30)(prepared, losses.margin, x, Y)
        torch.testing.assert_close(ours, descent.input_gradient(model, losses.margin, x, Y))


def test_the_bfloat16_attack_reaches_the_plain_loss(with_bfloat16):
    model = create_model("small_cnn", 3)
    adversary = trainer_for(model, eps=8 / 255, max_iter=10)._loop.update.learners[0].adversary
    assert adversary.bfloat16
    with frozen(model):
        adversary.model.refresh()
        ours = adversary.perturb(X, Y, start=X)
        gains = [cross_entropy(model(x), Y) - cross_entropy(model(X), Y) for x in (ours, BIM(8 / 255)(model, X, Y))]
    assert ours.dtype == torch.float32
    assert gains[0] > 0.98 * gains[1]


def test_bfloat16_is_refused_where_it_would_weaken_the_attack(with_bfloat16):
    class Offset(nn.Module):
        def forward(self, x):
            return (x + 300) - 300

    model = create_model("small_cnn", 3).eval().requires_grad_(False)
    assert cpu.suits_bfloat16(model, 2**20, ThreatModel(8 / 255), X, Y)
    assert not cpu.suits_bfloat16(model, 2**20, ThreatModel(1 / 255), X, Y)
    model.convolutions.insert(1, Offset())
    assert not cpu.suits_bfloat16(model, 2**20, ThreatModel(8 / 255), X, Y)


def test_training_ends_where_the_plain_path_does():
    start = create_model("small_cnn", 3, width=4, features=16)
    quick, plain = copy.deepcopy(start), copy.deepcopy(start)
    for model, shortcuts in ((quick, True), (plain, False)):
        trainer_for(model, BIM(0.03, steps=2), shortcuts=shortcuts)
    torch.testing.assert_close(quick.state_dict(), plain.state_dict(), atol=2e-3, rtol=1e-2)
