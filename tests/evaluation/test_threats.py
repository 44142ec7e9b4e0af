"""Radii, masks, L1 and unions through each interface. On a linear model the true verdicts are known."""

import math

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from helpers import Wrapped, blobs, classifier_for, cnn
from scipy.optimize import linprog
from torch import nn

from art_s2o import AdversarialTrainerS2O, Report, evaluate, transfer
from art_s2o.adapters.evasion import EvasionAttackS2O
from art_s2o.attacks import PGD
from art_s2o.threat import ThreatModel
from art_s2o.training import Plugin
from art_s2o.training.objectives import METHODS

SIZE, COUNT = 20, 100


def best_gain(slope, room, norm):
    """max slope . u over the unit ball and 0 <= u <= room, for slopes that are not negative."""
    if norm == "Linf":
        return slope @ room.clip(0, 1)
    if norm == "L1":
        return -linprog(-slope, np.ones((1, len(slope))), [1], bounds=[(0, min(r, 1)) for r in room]).fun
    below, above = 0.0, 1e6
    for _ in range(70):
        middle = (below + above) / 2
        below, above = (middle, above) if np.linalg.norm((middle * slope).clip(0, room)) <= 1 else (below, middle)
    return slope @ (below * slope).clip(0, room)


def true_margins(model, x, y, radii, norm, bounds):
    weight, bias, margins = model.weight.detach().double().numpy(), model.bias.detach().double().numpy(), []
    for point, label, radius in zip(x.double().numpy(), y.tolist(), np.broadcast_to(radii, x.shape), strict=True):
        free, found = radius > 0, []
        for rival in set(range(len(weight))) - {label}:
            slope = weight[rival] - weight[label]
            room = np.where(slope > 0, bounds[1] - point, point - bounds[0])[free] / radius[free]
            gain = best_gain(abs(slope * radius)[free], room, norm) if free.any() else 0
            found.append(slope @ point + bias[rival] - bias[label] + gain)
        margins.append(max(found))
    return np.array(margins)


def linear(count=COUNT):
    model, x = nn.Linear(SIZE, 3), (1.6 * torch.rand(count, SIZE) - 0.3).clamp(0, 1)
    return model, x, model(x).argmax(1)


@pytest.mark.parametrize("bounds", [(0, 1), (-math.inf, math.inf)])
@pytest.mark.parametrize("kind", ["plain", "radii", "mask", "masks"])
@pytest.mark.parametrize("eps", [{"Linf": 0.1}, {"L2": 0.4}, {"L1": 1.0}, {"Linf": 0.06, "L1": 0.6}], ids=str)
def test_every_verdict_on_a_linear_model(eps, kind, bounds):
    (model, x, y), random = linear(), np.random.default_rng(0)
    stretch = random.uniform(0, 2, SIZE) * (np.arange(SIZE) > 2) if kind == "radii" else 1
    mask = {
        "mask": np.arange(SIZE) % 3 > 0,
        "masks": random.random((COUNT, SIZE)) < np.linspace(0, 1, COUNT)[:, None],
    }.get(kind)
    radii = {norm: radius * stretch for norm, radius in eps.items()}
    report = evaluate(model, x, y, eps=radii, mask=mask, bounds=bounds, chunk_size=70, batch_size=64)
    each = [true_margins(model, x, y, r * (1 if mask is None else mask), norm, bounds) for norm, r in radii.items()]
    margins = np.max(each, 0)
    assert 0.1 < report.robust_accuracy < 0.9
    assert ((report.robust.numpy() == (margins < 0)) | (abs(margins) < 1e-5)).all()
    assert (report.unreliable, report.warnings, report.rejected) == (False, [], 0)
    assert torch.equal(model(report.adversarial).argmax(1) == y, report.robust)
    if len(eps) > 1:
        assert list(report.by_threat.values()) == pytest.approx([(own < 0).mean() for own in each])


def test_features_in_very_different_units_behind_a_hard_label():
    model, x, y = linear(40)
    units = 10 ** torch.linspace(-2, 5, SIZE)
    wrapped = Wrapped(model, lambda x: x / units, lambda z: nn.functional.one_hot(z.argmax(1), 3).float())
    radii = 0.1 * (torch.arange(SIZE) > 2)
    report = evaluate(wrapped, x * units, y, eps=radii * units, bounds=(-math.inf, math.inf), curve=True)
    assert (
        report.robust.tolist() == (true_margins(model, x, y, radii.numpy(), "Linf", (-math.inf, math.inf)) < 0).tolist()
    )
    assert not report.unreliable
    assert report.curve[0][1] > report.robust_accuracy > report.curve[-1][1]


def test_a_union_in_its_report(tmp_path):
    model, x, y = linear()
    evaluate(model, x, y, eps={"Linf": 0.06, "L1": 0.6}, attacks="pgd-5", curve=True).save(tmp_path / "r.json")
    report = Report.load(tmp_path / "r.json")
    report.save_html(tmp_path / "r.html")
    assert report.threat == "Linf 0.06 or L1 0.6"
    assert report.attack_accuracy["L1: PGD-5"] == report.by_threat["L1 0.6"] >= report.robust_accuracy
    assert all("worst case" in text for text in (str(report), (tmp_path / "r.html").read_text()))
    assert not report.setup.is_at(ThreatModel(0.06))


def test_masks_per_sample_follow_their_samples():
    (model, x, y), masks = linear(40), torch.rand(40, SIZE) < 0.5
    for attack in ("pgd-5", PGD(0.2, mask=masks, steps=5)):
        report = evaluate(model, x, y, eps=0.2, mask=masks, attacks=attack, batch_size=7, chunk_size=16, curve=True)
        assert (report.rejected, report.robust_accuracy < 0.8) == (0, True)
    assert transfer({"a": model}, x, y, eps=0.2, mask=masks, batch_size=7).rejected == 0
    classifier = classifier_for(model, shape=(SIZE,))
    for attack, given in (
        (EvasionAttackS2O(classifier, eps=0.2, batch_size=7, mask=masks), {}),
        (EvasionAttackS2O(classifier, eps={"L1": 1, "L2": 0.3}, batch_size=7), {"mask": masks.numpy()}),
    ):
        moved = attack.generate(x.numpy(), **given) != x.numpy()
        assert (moved[~masks].any(), moved.any(1).all()) == (False, True)
    with pytest.raises(ValueError, match="40 masks for 39 samples"):
        evaluate(model, x[1:], y[1:], eps=0.2, mask=masks)


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"clean"}))
def test_training_takes_the_norms_in_turn_and_keeps_to_the_masks(method):
    (x, y), masks, seen = blobs(32), torch.rand(32, 1, 8, 8) < 0.5, []

    class Watch(Plugin):
        def penalty(self, step, batch):
            seen.append(((batch.x_adv - batch.x).abs(), masks[batch.ids]))
            return 0.0

    trainer = AdversarialTrainerS2O(
        classifier_for(cnn()),
        eps={"Linf": 0.01, "L1": 1},
        mask=masks,
        method=method,
        max_iter=2,
        ratio=0.8,
        plugins=Watch,
    )
    trainer.fit(x, y, (x[:9], y[:9]), batch_size=8, nb_epochs=1, verbose=False)
    assert not any((change * ~mask).any() for change, mask in seen)
    assert [float(change.max()) > 0.031 for change, _ in seen] == [False, True] * 2


def test_arts_array_eps_means_the_same():
    model, x, y = linear()
    classifier, radii = classifier_for(model, shape=(SIZE,)), np.linspace(0.01, 0.2, SIZE, dtype=np.float32)
    attack = ProjectedGradientDescent(classifier, eps=radii, eps_step=radii / 3, max_iter=10, verbose=False)
    theirs, ours = (evaluate(classifier, x, y, eps=radii, attacks=attacks) for attacks in (attack, "fast"))
    assert (theirs.rejected, theirs.warnings) == (0, [])
    assert 0 <= theirs.robust_accuracy - ours.robust_accuracy < 0.1
    assert str(AdversarialTrainerS2O(classifier, attack).threat) == ours.threat


@pytest.mark.parametrize(
    ("attack", "threat", "name"),
    [
        ("standard", {"eps": 0.1, "mask": np.eye(8)}, "AutoAttack"),
        ("art.ProjectedGradientDescent", {"eps": np.eye(8) / 9}, "ProjectedGradientDescent"),
        ("torchattacks.PGD", {"eps": 1, "norm": 1}, "torchattacks's PGD"),
        ("torchattacks.PGD", {"eps": 1, "norm": 2}, "PGD attacks at Linf"),
        (torchattacks.PGD(cnn(), 0.1), {"eps": {"Linf": 0.1, "L2": 1}}, "PGD attacks at Linf"),
        ("deepfool", {"eps": 1, "norm": "L1"}, "DeepFool"),
    ],
)
def test_a_peer_that_cannot_honour_the_threat_is_refused(attack, threat, name):
    with pytest.raises(ValueError, match=name):
        evaluate(cnn(), *blobs(6), attacks=attack, **threat)


def test_standard_at_l1_is_the_official_suite():
    from pyautoattack import AutoAttack

    model, x = nn.Sequential(nn.Flatten(), nn.Linear(300, 10)).eval(), torch.rand(4, 3, 10, 10)
    y = model(x).argmax(1)
    report = evaluate(model, x, y, eps=30, norm="L1", attacks="standard", prepare=False)
    theirs = AutoAttack(model, norm="L1", eps=30, seed=0, device="cpu").run_standard_evaluation(x, y)[0]
    assert (report.standard, report.robust_accuracy) == (True, 0)
    torch.testing.assert_close(report.adversarial, theirs)
