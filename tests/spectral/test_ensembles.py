import copy
import itertools
import os
import signal

import pytest
import torch
from helpers import blobs, classifier_for, cnn, fitted, footprint, matrix_of, same_weights
from torch import nn

from art_s2o import (
    AdversarialTrainerS2O,
    Ensemble,
    Report,
    S2ORegularizer,
    evaluate,
    evaluate_ensemble,
    export_robustbench,
    load_model,
)
from art_s2o.attacks import BIM
from art_s2o.cli import main
from art_s2o.export.zoo.entry import load_entry
from art_s2o.models import create_model
from art_s2o.runs.train import train
from art_s2o.spectral import LOTOS, SpectralClipping
from art_s2o.training.objectives import METHODS

X, Y = blobs(64)


def convolutions(width=4):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, 2, 1), nn.ReLU(), nn.Conv2d(width, 4, 3), nn.Flatten(), nn.Linear(16, 3)
    )


def fit(model, attack=None, epochs=1, preprocessing=(0, 1), **options):
    options |= {} if attack else {"eps": 0.05, "max_iter": 2}
    trainer = AdversarialTrainerS2O(classifier_for(model, preprocessing=preprocessing), attack, seed=0, **options)
    trainer.fit(X, Y, batch_size=16, nb_epochs=epochs, verbose=False)
    return model


def test_the_output_is_the_log_of_the_mean_softmax():
    members = [cnn(seed=seed).eval() for seed in range(3)]
    assert torch.allclose(Ensemble(members)(X).exp(), sum(m(X).softmax(1) for m in members) / 3, atol=1e-6)
    with pytest.raises(ValueError, match="of its own"):
        Ensemble([members[0]] * 2)


@pytest.mark.parametrize("k", [1, 3])
def test_penalty_against_explicit_matrices(k):
    members, total = [convolutions(), convolutions(), convolutions(width=5)], 0
    weights = 1 - 0.01 * torch.arange(k).double()
    for (i, own), (j, other) in itertools.permutations(enumerate(members), 2):
        for index, shape in [(0, (3, 8, 8)), (2, (4, 4, 4))][: 1 if 2 in (i, j) else 2]:
            directions = torch.linalg.svd(matrix_of(other[index], shape)).Vh[:k]
            lengths = (matrix_of(own[index], shape) @ directions.T).norm(dim=0)
            total += weights / weights.sum() @ (lengths - 0.1).relu()
    lotos = LOTOS(Ensemble(members), X, k, mal=0.1)
    for _ in range(20):
        lotos.warm_up()
    assert lotos().item() == pytest.approx(float(total), rel=2e-2)


def test_training_lowers_the_penalty():
    start = Ensemble([convolutions(), convolutions()])
    plain, tied = (fit(copy.deepcopy(start), epochs=3, lotos=weight, lotos_mal=0.1) for weight in (0, 1))
    assert LOTOS(tied, X, mal=0.1)() < 0.7 * LOTOS(plain, X, mal=0.1)()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(30, 20), (30,)), (nn.Conv2d(4, 6, 3, 2, 1), (4, 8, 8)), (nn.Conv2d(4, 4, 3, groups=2), (4, 8, 8))],
)
def test_clipping_reaches_the_limit_and_leaves_small_layers_alone(layer, shape):
    layer.reset_parameters()
    example, before = torch.zeros(2, *shape), copy.deepcopy(layer)
    SpectralClipping(layer, example, 100)()
    assert same_weights(layer, before)
    clip = SpectralClipping(layer, example, 0.5)
    for seed in range(40):
        clip(seed)
    assert torch.linalg.matrix_norm(matrix_of(layer, shape), 2) == pytest.approx(0.5, rel=0.02)
    if isinstance(layer, nn.Linear):
        wanted = torch.linalg.svdvals(before.weight).clamp_max(0.5)
        assert torch.allclose(torch.linalg.svdvals(layer.weight), wanted, atol=0.05)


def test_a_single_model_is_clipped_in_training():
    clipped, plain = (fit(cnn(norm=False), epochs=6, spectral_limit=c, spectral_interval=1) for c in (0.8, None))
    norms = [torch.linalg.matrix_norm(matrix_of(model[0], (3, 8, 8)), 2) for model in (clipped, plain)]
    assert norms[0] < 0.9 < norms[1]


def test_each_member_trains_as_it_would_alone():
    options = {"attack": BIM(0.05, steps=2), "preprocessing": (0.5, 0.25), "awp": True}
    together = fit(Ensemble([cnn(seed=0), cnn(seed=1, norm=False)]), **options)
    for member, alone in zip(together.members, [cnn(seed=0), cnn(seed=1, norm=False)], strict=True):
        torch.testing.assert_close(member.state_dict(), fit(alone, **options).state_dict())


@pytest.mark.parametrize("method", METHODS)
def test_lotos_combines_with_every_method(method):
    start = Ensemble([cnn(seed=0), convolutions()])
    options = {"method": method, "spectral_limit": 2, "average": 0.5, "lotos_mal": 0}
    tied, loose = (fit(copy.deepcopy(start), lotos=weight, **options) for weight in (0.05, 0))
    assert tied(X).isfinite().all()
    assert not any(same_weights(a, b) for a, b in zip(tied.members, loose.members, strict=True))


def test_the_regulariser_finds_every_members_head():
    assert S2ORegularizer(create_model("small_cnn+test_resnet", 3)).layers == ["members.0.linear", "members.1.net.fc"]


def test_saturated_members_do_not_inflate_the_white_box_figure():
    def linear(weight, bias):
        layer = nn.Linear(3, 2)
        layer.weight.data, layer.bias.data = 1e4 * torch.tensor([[0.0] * 3, weight]), 1e4 * torch.tensor([0, bias])
        return layer

    ensemble = Ensemble(linear(row, -0.52 - 0.03 * i) for i, row in enumerate(torch.eye(3).tolist()))
    x, y = 0.5 + 0.01 * torch.rand(20, 3), torch.zeros(20, dtype=torch.long)
    assert evaluate(ensemble, x, y, eps=0.1, attacks="bim").robust_accuracy == 1
    report = evaluate(ensemble, x, y, eps=0.1)
    assert report.attack_accuracy["mean-logit search"] == report.robust_accuracy == 0


def test_the_report_holds_transfer_beside_white_box(tmp_path):
    (first, x, y), second, source = fitted(), fitted(noise=0.3)[0], fitted(noise=0.05)[0]
    ensemble = Ensemble([first, second])
    before = footprint(ensemble)
    report = evaluate_ensemble(ensemble, x, y, eps=0.15, sources={"<b>": source}, transfer_attack="bim")
    assert footprint(ensemble) == before
    examples = BIM(0.15)(first, x, y)
    eligible = (first(x).argmax(1) == y) & (second(x).argmax(1) == y) & (first(examples).argmax(1) != y)
    rate = (second(examples).argmax(1) != y)[eligible].double().mean().item()
    assert report.between_members.rate["member 1"]["member 2"] == pytest.approx(rate)
    right = (ensemble(x).argmax(1) == y) & (ensemble(BIM(0.15)(source, x, y)).argmax(1) == y)
    assert report.black_box.mean_accuracy == pytest.approx(right.double().mean().item())
    assert report.robust_accuracy <= report.black_box.mean_accuracy
    report.save(tmp_path / "r.json")
    assert str(Report.load(tmp_path / "r.json")) == str(report)
    report.save_html(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert all(words in page for words in ("white-box", "Transfer between the members", "&lt;b&gt;"))


def test_a_run_resumes_evaluates_and_exports(tiny, finished_run, tmp_path, capsys):
    recipe, options = tiny(members=2, lotos=0.05, spectral_limit=1, epochs=2), {"device": "cpu", "progress": False}
    whole = train(recipe, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, tmp_path / "run", callbacks=[lambda _: os.kill(os.getpid(), signal.SIGTERM)], **options)
    assert train(recipe, tmp_path / "run", **options).weights("last").read_bytes() == whole.weights("last").read_bytes()
    run = str(tmp_path / "run")
    assert main(["evaluate", run, "--sources", str(finished_run.folder), "--no-curve"]) == 0
    assert "Black-box accuracy is" in capsys.readouterr().out
    assert main(["evaluate", run, "--sources", run]) == 1
    assert main(["inspect", run, "--samples", "16"]) == 0
    assert main(["export", run, "--name", "Pair"]) == 0
    entry, weights = (next((tmp_path / "run/export").rglob(name)) for name in ("Pair.py", "Pair.pt"))
    assert torch.allclose(load_entry(entry, weights, "custom")(X), load_model(run)(X), atol=1e-5)


@pytest.mark.parametrize("dataset", ["cifar10", "imagenet"])
def test_unlike_members_export_without_art_s2o(dataset, tmp_path):
    classes = {"cifar10": 10, "imagenet": 1000}[dataset]
    model = create_model("wrn_10_1+test_resnet+helpers:Awkward+robnet_2_2_33333131231113", classes).eval()
    submission = export_robustbench(model, "Four", tmp_path, dataset=dataset, eps="8/255")
    assert "art_s2o " not in submission.entry.read_text()
    assert torch.allclose(load_entry(submission.entry, submission.weights, dataset)(X), model(X), atol=1e-5)
