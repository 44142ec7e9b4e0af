import copy
import json

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks.evasion import AutoProjectedGradientDescent, FastGradientMethod, ProjectedGradientDescent
from art.data_generators import NumpyDataGenerator, PyTorchDataGenerator
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.defences.trainer import Trainer
from helpers import Awkward, Wrapped, blobs, classifier_for, cnn, fitted, random_state, same_weights
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from art_s2o import AdversarialTrainerS2O, evaluate
from art_s2o.attacks import descent, losses
from art_s2o.network import Normalized, frozen
from art_s2o.s2o import laplace
from art_s2o.support.errors import NonFiniteLoss
from art_s2o.training import Objective, Plugin, validation
from art_s2o.training.batch import Batch
from art_s2o.training.callbacks import JsonLines, TensorBoard
from art_s2o.training.criterion import Criterion
from art_s2o.training.objectives import METHODS
from art_s2o.training.shortcuts.survey import Survey


def fit(model=None, data=None, epochs=1, batch_size=32, classifier=None, fit=None, **options):
    classifier = classifier or classifier_for(cnn() if model is None else model)
    options = ({} if "attack" in options else {"eps": 0.05, "max_iter": 2}) | {"seed": 0} | options
    trainer = AdversarialTrainerS2O(classifier, **options)
    x, y = data or blobs()
    trainer.fit(np.asarray(x), np.asarray(y), batch_size=batch_size, nb_epochs=epochs, verbose=False, **(fit or {}))
    return trainer


def training_inputs(model):
    seen = []
    model.register_forward_pre_hook(lambda module, args: seen.append(args[0].detach()) if module.training else None)
    return seen


def nearest_change(points, x):
    return (points[:, None] - x[None]).flatten(2).abs().amax(2).amin(1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"form": "soft-label", "norm": 2, "eps": 0.5, "ratio": 0.5, "eps_warmup": 1, "clip_grad": 5},
        {"awp": True, "average": 0.8, "label_smoothing": 0.1, "accumulate": 2, "layers": ["5", "7"]},
    ],
)
def test_every_method_learns_with_every_option(method, options):
    trainer, (x, y) = fit(epochs=5, batch_size=12, method=method, **options), blobs(seed=1)
    assert isinstance(trainer, Trainer)
    assert (trainer.predict(x.numpy()).argmax(1) == y.numpy()).mean() > 0.9
    assert [record["epoch"] for record in trainer.history] == [1, 2, 3, 4, 5]
    assert trainer.history[-1]["s2o"] > 0


@pytest.mark.parametrize("method", [name for name in METHODS if name != "clean"])
@pytest.mark.parametrize("threat", [{"eps": 0.1}, {"eps": 1.0, "norm": 2}])
def test_every_method_trains_on_examples_that_raise_the_loss(method, threat):
    class Comparing(Plugin):
        def penalty(self, step, batch):
            noisy = batch.x + (batch.x_adv - batch.x).roll(1, 0)
            with frozen(model):
                found.extend(losses.divergence(model(x), model(batch.x)).mean() for x in (batch.x_adv, noisy))
            return 0

    (model, x, y), found = fitted(), []
    fit(model, (x, y), batch_size=60, method=method, plugins=[Comparing], max_iter=5, **threat)
    assert found[0] > 2 * found[1] > 0


def test_adversarial_training_drops_the_fragile_feature():
    y = torch.arange(400) % 2
    sign = 2.0 * y[:, None] - 1
    x = torch.cat([sign * (torch.rand(400, 1) < 0.9) * 2 - sign, 0.1 * sign + 0.02 * torch.randn(400, 60)], 1)
    robust = {}
    for method in ("clean", "pgd"):
        classifier = classifier_for(
            nn.Sequential(nn.Linear(61, 16), nn.ReLU(), nn.Linear(16, 2)), 2, (61,), clip_values=None
        )
        fit(classifier=classifier, data=(x, y), epochs=8, eps=0.3, method=method, alpha=0, bounds=(-np.inf, np.inf))
        robust[method] = evaluate(classifier, x, y, eps=0.3, bounds=(-np.inf, np.inf)).robust_accuracy
    assert robust["pgd"] > 0.8 > 0.2 > robust["clean"]


class Shifted:
    """A stand-in attack whose examples are known."""

    def __call__(self, model, x, y):
        return (x + 0.04).clamp(0, 1)


def plain_loss(method, model, x, y):
    clean, adversarial = model(x).softmax(1), model(Shifted()(None, x, y)).softmax(1)
    rows, kl = torch.arange(len(y)), (clean * (clean / adversarial).log()).sum(1)
    if method == "trades":
        return (-clean[rows, y].log() + 6 * kl).mean()
    if method == "mart":
        rival = torch.stack(
            [max(p for k, p in enumerate(row) if k != label) for row, label in zip(adversarial, y, strict=True)]
        )
        return (-adversarial[rows, y].log() - (1.0001 - rival).log() + 6 * (1 - clean[rows, y]) * kl).mean()
    return -adversarial[rows, y].log().mean()


@pytest.mark.parametrize("method", ["pgd", "trades", "mart"])
@pytest.mark.parametrize("awp", [False, True])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_one_update_equals_the_plain_formulas(method, awp, accumulate):
    model, (x, y) = cnn(norm=False), blobs(30)
    plain = copy.deepcopy(model).double()
    weights = [p for p in plain.parameters() if p.ndim > 1]
    gradients = torch.autograd.grad(plain_loss(method, plain, x.double(), y), weights)
    shifts = [0.05 * awp * w.detach().norm() * g / g.norm() for w, g in zip(weights, gradients, strict=True)]
    torch._foreach_add_([w.data for w in weights], shifts)
    plain_loss(method, plain, x.double(), y).backward()
    torch.optim.SGD(plain.parameters(), 0.05).step()
    torch._foreach_sub_([w.data for w in weights], shifts)
    options = {"method": method, "awp": awp, "awp_gamma": 0.05, "accumulate": accumulate}
    fit(model, (x, y), batch_size=30 if accumulate == 1 else 12, attack=Shifted(), eps=0.05, alpha=0, **options)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.allclose(ours.double(), theirs, atol=1e-6)


@pytest.mark.parametrize(("method", "passes"), [("pgd", [8, 32]), ("trades", [32, 32]), ("clean", [32])])
def test_no_pass_is_repeated_and_only_real_ones_update_batchnorm(method, passes):
    model = cnn()
    seen = training_inputs(model)
    fit(model, blobs(32), method=method)
    assert [len(x) for x in seen] == [max(16, size) for size in passes]
    model = cnn()
    fit(model, blobs(32), method=method, awp=True)
    assert model[1].num_batches_tracked == (2 if method == "trades" else 1)


@pytest.mark.parametrize(("share", "interval", "clean_weight"), [(1, 1, 1 / 2), (0.5, 4, 4 / 9)])
def test_every_sample_weighs_the_same_in_laplace(share, interval, clean_weight):
    model, (x, y) = cnn(norm=False), blobs(64)
    plain, seen = copy.deepcopy(model), training_inputs(model)
    fit(model, (x, y), batch_size=64, attack=Shifted(), eps=0.05, alpha=20, clean_share=share, clean_interval=interval)
    clean, adversarial = (
        laplace.running_penalty(plain[:-1](inputs)[None], plain[-1].weight, {}, laplace.Variant()) for inputs in seen
    )
    penalty = clean_weight * clean + (1 - clean_weight / interval) * adversarial
    (plain_loss("pgd", plain, x, y) + 20 * penalty).backward()
    torch.optim.SGD(plain.parameters(), 0.05).step()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-5)


def test_paired_equals_its_plain_formula():
    torch.manual_seed(0)
    clean, adversarial = (3 * torch.randn(6, 4)).requires_grad_(), (3 * torch.randn(6, 4)).requires_grad_()
    y, criterion = torch.arange(6) % 4, Criterion(None, 0.4)
    fit, consistency = METHODS["paired"](beta=7)(Batch(lambda logits: logits, criterion, clean, adversarial, y, y))
    p, q = clean.double().softmax(1), adversarial.double().softmax(1)
    middle = (p + q) / 2
    gaps = (p * (p / middle).log() + q * (q / middle).log()).sum(1) / 2
    plain = (-0.6 * q[torch.arange(6), y].log() - 0.1 * q.log().sum(1) + 7 * gaps).mean()
    assert (fit + consistency).item() == pytest.approx(plain.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(v, (clean, adversarial)) for v in (fit + consistency, plain)))


def test_trades_maximises_kl_even_when_given_arts_pgd(monkeypatch):
    used, descend = [], descent.descend
    monkeypatch.setattr(
        descent, "descend", lambda m, loss, *a, **k: used.append((loss, a[-1])) or descend(m, loss, *a, **k)
    )
    classifier = classifier_for(cnn())
    fit(
        classifier=classifier,
        attack=ProjectedGradientDescent(classifier, eps=0.1, eps_step=0.02, max_iter=3),
        method="trades",
    )
    assert used[0] == (losses.divergence, pytest.approx([0.2] * 3))


def test_kl_has_finite_gradients_where_probabilities_underflow():
    logits = torch.tensor([[200.0, 0.0], [0.0, 200.0]], requires_grad=True)
    assert torch.autograd.grad(losses.divergence(logits[:1], logits[1:]).sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize(
    ("options", "reach"),
    [
        ({}, 1),
        ({"method": "fast"}, 1),
        ({"method": "nfgsm"}, 3),
        ({"method": "avmixup"}, 2),
        ({"eps_warmup": 4}, 0.25),
        ({"eps_factor": 1.5}, 1.5),
    ],
)
def test_each_method_has_its_reach(options, reach):
    model, (x, y) = cnn(), blobs(64, noise=0.3)
    seen = training_inputs(model)
    fit(model, (x, y), batch_size=64, alpha=0, **options)
    assert nearest_change(seen[0], x).max().item() == pytest.approx(reach * 0.05, rel=0.05)


def test_ratio_and_per_feature_bounds():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.rand(40, 4)
    high, seen = torch.tensor([1, 0.2, 5, 9]), training_inputs(model)
    classifier = classifier_for(model, 2, (4,), clip_values=(np.zeros(4), high.numpy()))
    fit(classifier=classifier, data=(x * high, torch.arange(40) % 2), batch_size=40, eps=0.3, alpha=0, ratio=0.25)
    assert (nearest_change(seen[0], x * high) > 0).sum() == 10
    assert ((seen[0] >= 0) & (seen[0] <= high)).all()


def test_preprocessing_is_applied_once_and_batchnorm_trains_after_predict():
    mean, std, data = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.25]), blobs()
    outside, inside = classifier_for(cnn(), preprocessing=(mean, std)), Normalized(cnn(), mean, std)
    trainer = AdversarialTrainerS2O(outside, eps=0.05, max_iter=2, seed=0)
    outside.predict(data[0].numpy())
    trainer.fit(*data, data, 32, 1, verbose=False)
    other = fit(inside, fit={"validation_data": data})
    assert same_weights(outside.model, inside.net)
    assert outside.model[1].num_batches_tracked == 3
    accuracy = (trainer.predict(data[0]).argmax(1) == data[1].numpy()).mean()
    assert trainer.history[0]["validation_clean_accuracy"] == other.history[0]["validation_clean_accuracy"] == accuracy


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_class_weights_are_honoured(smoothing):
    model, (x, y), weight = cnn(norm=False), blobs(30), torch.tensor([5.0, 1.0, 0.1])
    expected = cross_entropy(model(x), y, weight, label_smoothing=smoothing).item()
    classifier = classifier_for(model, loss=nn.CrossEntropyLoss(weight))
    trainer = fit(classifier=classifier, data=(x, y), method="clean", alpha=0, label_smoothing=smoothing)
    assert trainer.history[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_label_and_array_forms_give_the_same_weights():
    x, y = blobs()
    pixels = (x * 255).byte().numpy()
    pixels.flags.writeable = False
    forms = [(pixels / 255, y), (pixels, np.eye(3)[y]), (pixels, y.numpy().astype(np.uint16)[:, None])]
    first, *others = (fit(data=form).classifier.model for form in forms)
    assert all(same_weights(first, other) for other in others)


def test_a_second_fit_continues_the_stream_and_spares_the_global_one():
    model = nn.Sequential(nn.Dropout(0.1), cnn())
    twin, before = copy.deepcopy(model), random_state()
    twice = fit(twin)
    twice.fit(*blobs(), batch_size=32, nb_epochs=1, verbose=False)
    fit(model, epochs=2)
    assert same_weights(model, twin)
    assert len(twice.history) == 2
    assert random_state() == before
    assert not same_weights(fit(seed=1).classifier.model, fit(seed=2).classifier.model)


@pytest.mark.parametrize(
    ("build", "rates"),
    [
        (lambda o: lr_scheduler.MultiStepLR(o, [1]), [0.05, 0.005]),
        (lambda o: CosineLRScheduler(o, 2), [0.05, 0.025]),
        (lambda o: CosineLRScheduler(o, 6, t_in_epochs=False), [0.025, 0]),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o), [0.05, 0.05]),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 7, pct_start=4 / 7), [0.1, 0]),
    ],
)
def test_schedulers(build, rates):
    classifier = classifier_for(cnn())
    trainer = fit(classifier=classifier, epochs=2, fit={"scheduler": build(classifier.optimizer)})
    assert [record["lr"] for record in trainer.history] == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda c: ProjectedGradientDescent(c, eps=0.05, eps_step=0.03, max_iter=2, verbose=False),
        lambda c: FastGradientMethod(c, eps=0.05),
        lambda c: AutoProjectedGradientDescent(c, eps=0.05, max_iter=2, nb_random_init=1, verbose=False),
        lambda c: torchattacks.PGD(c.model, eps=0.05, alpha=0.03, steps=2),
        lambda c: torchattacks.APGD(c.model, eps=0.05, steps=2),
    ],
)
def test_peer_attacks_see_the_preprocessing(build):
    model, (x, y), seen = cnn(), blobs(32, noise=0.3), []
    classifier = classifier_for(model, preprocessing=(0.5, 0.1))
    attack, state = build(classifier), random_state()
    model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].detach() * 0.1 + 0.5))
    trainer = fit(classifier=classifier, data=(x, y), attack=attack)
    assert trainer.threat.eps == 0.05
    assert nearest_change(torch.cat(seen), x).max().item() == pytest.approx(0.05, rel=1e-3)
    assert model[1].num_batches_tracked == 1
    assert random_state() == state
    assert getattr(attack, "model", model) is model


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y, loader: loader,
        lambda x, y, loader: PyTorchDataGenerator(loader, len(x), 40),
        lambda x, y, loader: NumpyDataGenerator(x.numpy(), np.eye(3)[y], 40),
    ],
)
def test_generators_do_not_drift(build):
    model, (x, y) = cnn(), blobs(96)
    loader = DataLoader(TensorDataset(x, y), 40, shuffle=True, drop_last=True)
    trainer = AdversarialTrainerS2O(classifier_for(model), eps=0.05, max_iter=1)
    trainer.fit_generator(build(x, y, loader), 3, validation_data=loader, verbose=False)
    assert model[1].num_batches_tracked == 6
    assert "validation_robust_accuracy" in trainer.history[-1]


def test_callbacks_early_stopping_and_best_weights(tmp_path):
    model, (x, y), weights = cnn(), blobs(), []
    callbacks = [
        lambda _: weights.append(copy.deepcopy(model)),
        JsonLines(tmp_path / "log"),
        TensorBoard(tmp_path / "tb"),
    ]
    options = {"validation_data": (x, (y + 1) % 3), "callbacks": callbacks, "restore_best": True}
    trainer = fit(model, epochs=20, patience=2, fit=options)
    assert len(trainer.history) == 3
    assert same_weights(model, weights[0])
    assert [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()] == trainer.history
    assert list((tmp_path / "tb").glob("events*"))
    assert len(fit(epochs=9, fit={"callbacks": [lambda record: record["epoch"] == 2]}).history) == 2


def test_own_objectives():
    def function(batch):
        return batch.criterion(batch.adversarial_logits, batch.target), 0

    assert same_weights(*(fit(method=method, alpha=0).classifier.model for method in (function, Objective())))
    assert fit(method=function).history[0]["s2o"] > 0


def test_chance_is_reported():
    with pytest.warns(UserWarning, match="at chance"):
        fit(data=(torch.full((30, 3, 8, 8), 0.5), torch.arange(30) % 3))


def test_catastrophic_overfitting_keeps_the_earlier_weights(monkeypatch):
    model, weights, scores = cnn(), [], iter([0.3, 0.45, 0.4, 0.02])
    monkeypatch.setattr(validation, "accuracies", lambda *_: (0.9, next(scores)))
    with pytest.warns(UserWarning, match="catastrophic overfitting in epoch 4"):
        trainer = fit(
            model,
            epochs=9,
            method="fast",
            on_collapse="stop",
            fit={"callbacks": [lambda _: weights.append(copy.deepcopy(model))]},
        )
    assert len(trainer.history) == 4
    assert same_weights(model, weights[1])


@pytest.mark.parametrize("options", [{"method": "fast"}, {"method": "nfgsm"}, {"max_iter": 1}])
@pytest.mark.parametrize(("choice", "steps"), [("recover", 2), ("ignore", 1)])
def test_a_collapsed_run_goes_on_with_more_steps(options, choice, steps, monkeypatch, recwarn):
    scores, used, descend = iter([0.45, 0.02, 0.45]), [], descent.descend
    monkeypatch.setattr(validation, "accuracies", lambda *_: (0.9, next(scores)))
    monkeypatch.setattr(descent, "descend", lambda *a, **k: used.append(len(a[5])) or descend(*a, **k))
    history = fit(epochs=3, on_collapse=choice, **options).history
    assert used == [1] * 6 + [steps] * 3
    assert ["recovered" in record for record in history] == [False, choice == "recover", False]


def test_a_collapse_before_any_peak_is_noticed(monkeypatch):
    monkeypatch.setattr(validation, "accuracies", lambda *_: (0.3, 0.0))
    with pytest.warns(UserWarning, match="epoch 1.*goes on with 2"):
        fit(data=blobs(240), batch_size=4, method="fast", alpha=0)


def test_divergence_keeps_the_last_good_weights():
    classifier, weights = classifier_for(cnn()), []

    def sabotage(_):
        weights.append(copy.deepcopy(classifier.model))
        classifier.optimizer.param_groups[0]["lr"] = 1e30

    with pytest.raises(NonFiniteLoss, match="epoch 2"):
        fit(classifier=classifier, epochs=3, fit={"callbacks": [sabotage]})
    assert same_weights(classifier.model, weights[0])


def test_awkward_models_and_a_trailing_single_sample():
    from types import SimpleNamespace

    with_norm = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    for model in (Awkward(), Wrapped(cnn(), after=lambda z: SimpleNamespace(logits=z)), with_norm):
        assert np.isfinite(fit(model, blobs(33), amp=True).history[0]["loss"])


def test_a_pytorch_defence_is_applied_where_art_applies_it():
    class Halve(PreprocessorPyTorch):
        def forward(self, x, y=None):
            return x / 2, y

    for apply_fit, highest in ((True, 0.5), (False, 1)):
        seen = training_inputs(model := cnn())
        fit(classifier=classifier_for(model, preprocessing_defences=Halve("cpu", apply_fit=apply_fit)))
        assert torch.cat(seen).max() == highest


X, Y = blobs(12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": None}, "eps is required"),
        ({"eps": 8}, "8/255"),
        ({"method": "nope"}, "unknown method"),
        ({"beta": 6}, "trades, mart and paired"),
        ({"avarage": 0.9}, "did you mean 'average'"),
        ({"data": (X * 255, Y)}, "Divide by 255"),
        ({"data": (X - 0.5, Y)}, "normalisation"),
        ({"data": (X * torch.nan, Y)}, "NaN"),
        ({"data": (X, Y - 1)}, "labels run from -1"),
        ({"data": (X, Y + 0.7)}, "whole numbers"),
        ({"data": (X, np.eye(4)[Y])}, "4 columns"),
        ({"data": (X, Y[:5])}, "12 samples but 5"),
        ({"data": (X[:0], Y[:0])}, "no data"),
        ({"data": (X.permute(0, 2, 3, 1), Y)}, "NCHW"),
        ({"model": cnn(5)}, "5 outputs"),
        ({"model": cnn(1)}, "2 outputs"),
        ({"model": Wrapped(cnn(), after=lambda z: (z, z))}, "returns a tuple"),
        ({"model": Wrapped(cnn(), torch.round)}, "no gradient"),
        ({"classifier": classifier_for(cnn(), clip_values=None)}, "no clip_values"),
        (
            {"classifier": classifier_for(cnn(), clip_values=(0, 255)), "data": ((X * 255).byte(), Y)},
            "less than one level",
        ),
        ({"attack": FastGradientMethod(classifier_for(cnn()), targeted=True)}, "targeted"),
    ],
)
def test_mistakes_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def test_an_update_reads_nothing_to_the_host_and_the_attack_takes_no_weight_gradients():
    from torch.utils._python_dispatch import TorchDispatchMode

    from art_s2o.data.batches import Shard

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__.partition(".")[0])
            if names[-1] == "convolution_backward":
                weight_gradients.append(args[-1][1])
            return func(*args, **(kwargs or {}))

    for method in METHODS:
        update = fit(method=method, awp=True, average=0.9, clip_grad=1, norm=1, max_iter=3)._loop.update
        update.model.train()
        names, weight_gradients = [], []
        with Operations():
            update([Shard(X, Y, len(X))], 1)
        assert not {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"} & set(names), method
        assert weight_gradients.count(False) == (1 if METHODS[method].one_step else 0 if method == "clean" else 3)


@pytest.mark.parametrize("options", [{"method": "trades", "awp": True, "amp": True}, {"norm": 2, "eps_warmup": 2}])
def test_compiles_whole_and_once(options, monkeypatch):
    torch._dynamo.reset()
    graphs, counts, compile = [], [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=backend, fullgraph=True, dynamic=False))
    trainer = fit(epochs=3, compile=True, fit={"callbacks": [lambda _: counts.append(len(graphs))]}, **options)
    assert trainer._loop.update.learners[0].adversary._step.active
    assert trainer._loop.update.learners[0]._logits.active
    assert 2 <= counts[0] == counts[-1] <= 5
    assert trainer.history[-1]["loss"] == pytest.approx(fit(epochs=3, **options).history[-1]["loss"], rel=0.1)


def test_inductor_trains_like_the_plain_path():
    compiled, plain = (fit(nn.Sequential(nn.Flatten(), *copy.deepcopy(LAYERS)), compile=flag) for flag in (True, False))
    assert compiled._loop.update.learners[0].adversary._step.active
    assert compiled.history[0]["loss"] == pytest.approx(plain.history[0]["loss"], rel=1e-3)


LAYERS = [nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 3)]


def test_a_model_that_cannot_be_compiled_still_trains(monkeypatch):
    torch._dynamo.reset()
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=lambda *_: 1 / 0))
    with pytest.warns(UserWarning, match="runs uncompiled"):
        trainer = fit(compile=True)
    assert trainer.history[0]["loss"] == pytest.approx(fit().history[0]["loss"], rel=1e-2)


def test_the_shortcuts_reach_the_plain_attacks_loss(trained):
    model, x, y = trained
    model = copy.deepcopy(model)
    adversary = fit(model, max_iter=10)._loop.update.learners[0].adversary
    with frozen(model):
        adversary.prepare(x, y, Survey(model, x))
        assert adversary.model.folds
        ours = adversary.perturb(adversary.model.arrange(x), y, start=x)
    theirs = torchattacks.PGD(model, 0.05, 0.0125, 10, random_start=False)(x, y)
    assert cross_entropy(model(ours), y).item() == pytest.approx(cross_entropy(model(theirs), y).item(), rel=1e-2)
