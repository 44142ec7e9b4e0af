import pytest
import torch
from helpers import blobs, cnn, footprint
from torch import nn

from art_s2o.attacks import BIM, FGSM, MIFGSM, PGD, MarginPGD

ATTACKS = [FGSM, BIM, MIFGSM, PGD, MarginPGD]


@pytest.mark.parametrize("kind", ATTACKS)
@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_attacks_reach_the_optimum_of_a_linear_model(kind, norm):
    model, x, y = nn.Linear(12, 2), torch.rand(9, 12), torch.zeros(9, dtype=torch.long)
    slope = (model.weight[1] - model.weight[0]).detach()
    found = kind(0.1, norm=norm, bounds=(-9, 9))(model, x, y)
    assert torch.allclose((found - x) @ slope, 0.1 * slope.norm(1 if norm == "Linf" else 2).expand(9), rtol=0.03)


def test_targeted_attack_reaches_its_target(trained):
    model, x, y = trained
    assert (model(PGD(0.5, targeted=True, restarts=2)(model, x, (y + 1) % 3)).argmax(1) == (y + 1) % 3).all()


def test_attack_leaves_no_trace_even_after_an_exception():
    model, (x, y) = cnn(), blobs(8)
    model[1].eval()
    model[0].bias.requires_grad_(False)
    model(x).sum().backward()
    before, attack = footprint(model), PGD(0.1, steps=2)
    with torch.no_grad():
        assert not torch.equal(attack(model, x, y), attack(model, x, y))
    with pytest.raises(ZeroDivisionError):
        PGD(0.1, loss=lambda *_: 1 / 0)(model, x, y)
    assert footprint(model) == before
