"""What only CUDA has. ``make gpu-check`` also runs tests/device on it."""

import copy
import warnings

import pytest
import torch
from helpers import blobs, classifier_for, cnn, fitted, footprint

from art_s2o import AdversarialTrainerS2O, S2ORegularizer, evaluate, load_model, weight_statistics
from art_s2o.runs.train import train

pytestmark = pytest.mark.gpu
X, Y = blobs()


def fit(model, device="gpu", **options):
    trainer = AdversarialTrainerS2O(classifier_for(model, device_type=device), eps=0.05, max_iter=3, seed=0, **options)
    trainer.fit(X, Y, batch_size=32, nb_epochs=4, verbose=False, crop=1, flip=False)
    return trainer


@pytest.mark.parametrize("options", [{"alpha": 0}, {}, {"method": "trades", "awp": True, "average": 0.5}])
def test_the_tuned_path_compiles_and_trains_like_a_cpu(options):
    torch._dynamo.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs uncompiled")
        tuned = fit(cnn(), amp=True, compile=True, **options)
    assert tuned.history[-1]["loss"] == pytest.approx(fit(cnn(), "cpu", **options).history[-1]["loss"], abs=0.25)


def test_evaluation_and_statistics_agree_with_a_cpu():
    model, x, y = fitted()
    before, reports = footprint(model), [evaluate(model, x, y, eps=0.13, device=place) for place in ("cpu", "cuda")]
    assert footprint(model) == before
    assert int((reports[0].robust != reports[1].robust).sum()) <= 1
    cpu, gpu = (weight_statistics(copy.deepcopy(model).to(place), x, y, eps=0.05) for place in ("cpu", "cuda"))
    assert gpu.layers["7"]["clean"].frobenius == pytest.approx(cpu.layers["7"]["clean"].frobenius, rel=0.05)


def test_a_run_from_the_gpu_loads_on_a_cpu(tiny, tmp_path):
    run = train(tiny(), tmp_path, device="cuda", progress=False)
    assert "compiled attack" in run.shortcuts.partition("Off")[0], run.shortcuts
    assert (load_model(tmp_path)(X).argmax(1) == Y).float().mean() > 0.8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_regulariser_under_data_parallel():
    model, penalties = cnn(norm=False).cuda(), []
    for wrapped in (model, torch.nn.DataParallel(model)):
        s2o = S2ORegularizer(wrapped)
        with s2o.record():
            wrapped(X.cuda())
        penalties.append(s2o.penalty().item())
    assert penalties[1] == pytest.approx(penalties[0], rel=0.01)
