import sys

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks import EvasionAttack
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.trainer import AdversarialTrainer
from helpers import classifier_for, fitted, footprint
from pyautoattack import AutoAttack

from art_s2o import evaluate
from art_s2o.adapters.evasion import EvasionAttackS2O
from art_s2o.network import Normalized


def test_standard_equals_pyautoattack_called_directly():
    model, x, y = fitted(10, 30)
    x, y, trace = x[:8], y[:8], sys.gettrace()
    before = footprint(model)
    report = evaluate(model, x, y, eps=0.11, attacks="standard", seed=3, prepare=False)
    assert (footprint(model), sys.gettrace()) == (before, trace)
    theirs, predictions = AutoAttack(model, eps=0.11, seed=3).run_standard_evaluation(x, y, batch_size=256)
    assert 0 < report.robust_accuracy < 1
    assert torch.equal(report.adversarial, theirs)
    assert torch.equal(report.robust, predictions == y)
    assert report.standard
    assert "AutoAttack" in str(report)


@pytest.mark.parametrize(
    "build",
    [
        lambda c: "apgd-ce",
        lambda c: "fab",
        lambda c: "square",
        lambda c: "torchattacks.PGD:steps=5,alpha=20/255",
        lambda c: "art.BasicIterativeMethod:max_iter=8",
        lambda c: torchattacks.APGD(c.model, eps=0.3),
        lambda c: torchattacks.MultiAttack(
            [torchattacks.FGSM(c.model, 0.01), torchattacks.FAB(c.model, eps=0.3, n_classes=3)]
        ),
        lambda c: ProjectedGradientDescent(c, eps=0.3, max_iter=5, verbose=False),
    ],
)
def test_peer_attacks_are_guarded(build, trained):
    model, x, y = trained
    inner = Normalized(model, [-2.0], [4.0]).train()
    classifier = classifier_for(inner, preprocessing=(0.5, 0.25))
    attack, before = build(classifier), footprint(inner)
    report = evaluate(classifier, x[:9], y[:9], eps=0.3, attacks=attack)
    assert footprint(inner) == before
    assert (report.clean_accuracy, report.rejected) == (1, 0)
    assert report.robust_accuracy < 0.4


def test_the_peers_weaker_ensemble_is_not_called_autoattack(trained):
    assert "autoattack" not in str(evaluate(*trained, eps=0.6, attacks="torchattacks.AutoAttack")).lower()


def test_our_attacks_inside_art(trained):
    model, x, y = trained
    classifier = classifier_for(Normalized(model, [-2.0], [4.0]), preprocessing=(0.5, 0.25))
    attack = EvasionAttackS2O(classifier, eps=0.01, steps=5, batch_size=25)
    attack.set_params(eps=0.3)
    found = attack.generate(x.numpy())
    assert isinstance(attack, EvasionAttack)
    assert np.abs(found - x.numpy()).max() == pytest.approx(0.3)
    assert (classifier.predict(found).argmax(1) == y.numpy()).mean() < 0.1
    AdversarialTrainer(classifier, attack).fit(x.numpy(), np.eye(3, dtype=np.float32)[y], nb_epochs=1)
