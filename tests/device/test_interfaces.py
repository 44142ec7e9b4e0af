import copy

import numpy as np
import pytest
import timm
import torch
from helpers import Recurrent, Wrapped, blobs, classifier_for, cnn, fitted
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from art_s2o import (
    AdversarialTrainerS2O,
    Ensemble,
    S2OCriterion,
    S2ORegularizer,
    evaluate,
    export_robustbench,
    weight_statistics,
)
from art_s2o.adapters.classifier import move_classifier
from art_s2o.adapters.evasion import EvasionAttackS2O
from art_s2o.adapters.timm import S2OTask
from art_s2o.attacks import PGD
from art_s2o.models import create_model
from art_s2o.network import Normalized
from art_s2o.support import group, launch
from art_s2o.training.objectives import METHODS

X, Y = blobs(48)


def classifier_on(device, model=None, **options):
    classifier = classifier_for(model or cnn(), **options)
    move_classifier(classifier, torch.device(device))
    return classifier


@pytest.mark.parametrize(
    "options",
    [
        *({"method": method} for method in METHODS),
        {"form": "soft-label", "awp": True, "average": 0.5, "clip_grad": 1, "amp": True},
        {"ratio": 0.5, "accumulate": 2, "label_smoothing": 0.1, "norm": "L2"},
        {"layers": ["5", "7"], "laplace": {"log_determinant": True, "output_factor": True}},
        {
            "mask": np.random.default_rng(0).random((48, 1, 8, 8)) < 0.7,
            "eps": {"Linf": 0.03, "L1": np.tri(8)},
            "ratio": 0.8,
        },
        {"spectral_limit": 2, "spectral_interval": 1},
        {"attack": PGD(0.05, steps=2, restarts=2), "eps": None, "max_iter": None},
    ],
    ids=lambda options: options.get("method", next(iter(options))),
)
def test_the_art_trainer(options, device, watched_updates):
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 1]))
    classifier = classifier_on(device, preprocessing=(np.full(3, 0.5), np.full(3, 0.25)), loss=weighted)
    given = {name: value for name, value in ({"eps": 0.05, "max_iter": 2} | options).items() if value is not None}
    trainer = AdversarialTrainerS2O(classifier, seed=0, validation_steps=1, **given)
    trainer.fit(X.numpy(), Y.numpy(), (X[:9], Y[:9]), batch_size=12, nb_epochs=3, verbose=False, crop=1)
    assert len(watched_updates) >= 3
    assert trainer.history[-1]["loss"] < trainer.history[0]["loss"]
    assert trainer.predict(X.numpy()).shape == (48, 3)


@pytest.mark.parametrize("kind", ["float64 arrays", "tensors on the device", "loader"])
def test_data_may_lie_anywhere(kind, any_device):
    trainer = AdversarialTrainerS2O(classifier_on(any_device), eps=0.05, max_iter=1, seed=0, validation_steps=1)
    x, y = (X.to(any_device), Y.to(any_device)) if "device" in kind else (X.double().numpy(), Y.numpy())
    if kind == "loader":
        trainer.fit_generator(DataLoader(TensorDataset(X.double(), Y), 12), nb_epochs=6, verbose=False)
    else:
        trainer.fit(x, y, (x, y), batch_size=12, nb_epochs=6, verbose=False)
    assert evaluate(trainer.classifier, x, y, eps=0.01, attacks="fgsm").robust_accuracy > 0.6


def test_under_torchrun_the_classifier_follows_its_model(device, monkeypatch):
    monkeypatch.setattr(launch, "launched", lambda: True)
    monkeypatch.setattr(group, "join", lambda _: (torch.device(device), group.ALONE))
    classifier = classifier_for(cnn(), preprocessing=(0.5, 0.25), loss=nn.CrossEntropyLoss(torch.ones(3)))
    trainer = AdversarialTrainerS2O(classifier, eps=0.05, max_iter=1)
    trainer.fit(X, Y, batch_size=24, nb_epochs=1, verbose=False)
    assert classifier.device == torch.device(device)
    assert classifier.loss_gradient(X.numpy(), np.eye(3)[Y]).shape == X.shape
    assert evaluate(classifier, X, Y, eps=0, attacks="fgsm").clean_accuracy == pytest.approx(
        np.mean(trainer.predict(X.numpy()).argmax(1) == Y.numpy())
    )


@pytest.mark.parametrize("form", ["laplace", "soft-label"])
def test_the_timm_task(form, device, no_waiting):
    model, (x, y) = timm.create_model("test_resnet", num_classes=3).to(device), blobs(4, shape=(3, 32, 32))
    x, y, half = x.to(device), y.to(device), torch.full((3,), 0.5, device=device)
    task = S2OTask(model, form=form, attack=PGD("4/255", steps=1), mean=half, std=half, verbose=False)
    task(2 * x - 1, y)
    with no_waiting():
        result = task(2 * x - 1, y)
        result["loss"].backward()
    assert result["loss"] != nn.functional.cross_entropy(result["output"], y)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_regulariser_follows_its_model_to_the_device(device):
    def loss(place):
        with s2o.record():
            logits = model.to(place)(X.to(place))
        return s2o(S2OCriterion()(logits, Y.to(place)), Y.to(place)).item()

    model = cnn()
    s2o = S2ORegularizer(model)
    assert [loss(device), loss("cpu")] == pytest.approx([loss("cpu")] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("suite", "threat"),
    [
        *(
            (suite, {"eps": 0.14})
            for suite in ("fast", "paper", "mifgsm", "art.FastGradientMethod", "torchattacks.PGD")
        ),
        *((suite, {"eps": 0.4}) for suite in ("standard", "apgd-t", "apgd-dlr", "fab-t", "square")),
        ("fast", {"eps": {"L1": 40, "Linf": 0.1}, "mask": torch.rand(8, 1, 8, 8) < 0.9}),
        *((suite, {"eps": 3, "norm": "L2"}) for suite in ("fast", "standard", "cw-l2", "deepfool")),
    ],
    ids=str,
)
def test_every_suite_agrees_with_the_cpu(suite, threat, device):
    model, x, y = fitted(classes=4)
    host, ours = (evaluate(model, x[:8], y[:8], attacks=suite, device=place, **threat) for place in ("cpu", device))
    assert ours.setup["device"] != "cpu"
    assert int((host.robust != ours.robust).sum()) <= 1
    assert not ours.robust.all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: Wrapped(net, before=lambda x: (7 * x).round() / 7),
        lambda net: Wrapped(net, before=lambda x: x + 0.01 * torch.randn_like(x)),
        lambda net: Wrapped(net, after=lambda logits: logits.softmax(1)),
    ],
    ids=["rounding", "random", "softmax"],
)
def test_escalations(wrap, any_device):
    model, x, y = fitted()
    report = evaluate(wrap(model), x[:3], y[:3], eps=0.3, device=any_device)
    assert "escalated" in report.warnings[0] or report.expected
    assert report.robust_accuracy == 0


def test_statistics_and_bounds_may_lie_on_the_device(any_device, tmp_path):
    half, bounds = torch.full((3,), 0.5, device=any_device), torch.tensor([0.0, 1], device=any_device)
    model, x, y = Normalized(cnn(10).to(any_device), half, half), X[:6].to(any_device), Y[:6].to(any_device)
    examples = PGD(0.1, bounds=bounds, steps=2)(model, x, y)
    assert (examples - x).abs().max().item() == pytest.approx(0.1)
    assert evaluate(model, x, y, eps=0.1, bounds=(half[:, None, None] * 0, 1), attacks="fgsm").samples == 6
    host, ours = (weight_statistics(m, x, y, eps=0.1, bounds=bounds) for m in (copy.deepcopy(model).cpu(), model))
    assert ours.terms.log_product == pytest.approx(host.terms.log_product, abs=0.05)
    own = create_model("small_cnn", 10, width=4, mean=half, std=half).to(any_device)
    assert export_robustbench(own, "A", tmp_path, dataset="cifar10", eps="8/255", bounds=bounds).weights.exists()


def test_our_attack_as_one_of_art(device):
    model, x, y = fitted()
    classifier = classifier_on(device, model)
    examples = EvasionAttackS2O(classifier, eps=0.3).generate(x.numpy(), y.numpy())
    assert np.mean(classifier.predict(examples).argmax(1) == y.numpy()) < 0.1


def test_an_ensemble_with_lotos(device, watched_updates):
    classifier = classifier_on(device, Ensemble([cnn(seed=0), cnn(seed=1)]))
    trainer = AdversarialTrainerS2O(classifier, eps=0.05, max_iter=1, lotos=0.05, spectral_limit=2, seed=0)
    trainer.fit(X, Y, batch_size=12, nb_epochs=3, verbose=False)
    assert watched_updates
    assert trainer.history[-1]["loss"] < trainer.history[0]["loss"]


def test_a_recurrent_model(device):
    if device.startswith("sim"):
        pytest.skip("the simulated device has no fused RNN cell; test_hardware.py has a stand-in for cuDNN's")
    trainer = AdversarialTrainerS2O(classifier_on(device, Recurrent()), eps=0.05, max_iter=1, seed=0)
    trainer.fit(X, Y, batch_size=12, nb_epochs=2, verbose=False)
    assert evaluate(trainer.classifier, X[:6], Y[:6], eps=0.5).robust_accuracy < 0.5
