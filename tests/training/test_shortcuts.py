"""Each shortcut of training against the plain path."""

import copy
import os
import platform
import re
from unittest import mock

import pytest
import torch
from helpers import blobs, classifier_for, cnn
from torch import nn
from torch.nn.functional import cross_entropy

from art_s2o import AdversarialTrainerS2O
from art_s2o.attacks import BIM, descent, losses
from art_s2o.cli import main
from art_s2o.models import create_model
from art_s2o.network import Prepared, frozen
from art_s2o.network.rounded import Rounded
from art_s2o.recipes import load_recipe
from art_s2o.runs.folder import Run
from art_s2o.runs.train import train
from art_s2o.support import hardware
from art_s2o.training.adversary import Adversary
from art_s2o.training.shortcuts import cpu
from art_s2o.training.shortcuts.recompute import recomputed_activations
from art_s2o.training.shortcuts.survey import Survey
from benchmarks.fast_paths import EmulatedTF32

X, Y = blobs(24, shape=(3, 32, 32), noise=0.3)


def trainer_for(model, attack=None, **options):
    trainer = AdversarialTrainerS2O(classifier_for(model, shape=X.shape[1:], lr=0.01), attack, seed=0, **options)
    trainer.fit(X, Y, batch_size=12, nb_epochs=1, verbose=False)
    return trainer


@pytest.fixture
def with_bfloat16(monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda _: hardware.Hardware("cpu", "cpu", bfloat16=True))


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
        assert Survey(model, x).activation == 16 * 32 * 32 * 8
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

    model = create_model("small_cnn", 3)
    assert "bfloat16 attack, bfloat16 update" in trainer_for(model, eps=8 / 255, max_iter=1).shortcuts.split("Off")[0]
    assert "bfloat16 update (it would round the input" in trainer_for(model, eps=1 / 255, max_iter=1).shortcuts
    assert "bfloat16 update (amp is false)" in trainer_for(model, eps=8 / 255, max_iter=1, amp=False).shortcuts
    model.convolutions.insert(1, Offset())
    assert "bfloat16 update (it weakens the attack)" in trainer_for(model, eps=8 / 255, max_iter=1).shortcuts


def test_training_ends_where_the_plain_path_does():
    start = create_model("small_cnn", 3, width=4, features=16)
    quick, plain = copy.deepcopy(start), copy.deepcopy(start)
    for model, shortcuts in ((quick, True), (plain, False)):
        trainer_for(model, BIM(0.03, steps=2), shortcuts=shortcuts)
    torch.testing.assert_close(quick.state_dict(), plain.state_dict(), atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("model", ["preact_resnet18", "wrn_16_2"])
def test_folding_and_channels_last_survive_tf32(model):
    model, x = create_model(model, 3), X[:8]
    torch.optim.swa_utils.update_bn([x], model)
    with frozen(model), EmulatedTF32():
        assert Prepared(model, x).status == {"channels-last": None, "folded BatchNorm": None}
        assert Prepared(model, x, exact=True).status["folded BatchNorm"]  # gradients alone would drop it


def test_trades_stays_compiled_although_its_first_gradient_is_rounding_noise(monkeypatch):
    """The compiler's stand-in rounds in its own way, as fused kernels do. benchmarks/fast_paths.py has inductor."""

    def compile_roughly(function, **_):
        def rough(model, *arguments):
            return function(lambda x: model(x + 1e-3 * torch.randn_like(x)), *arguments)

        return rough if function is descent.step else function

    monkeypatch.setattr(torch, "compile", compile_roughly)
    trainer = trainer_for(create_model("wrn_10_1", 3), eps=8 / 255, max_iter=1, method="trades", compile=True)
    assert "folded BatchNorm" in trainer.shortcuts.split("Off")[0]
    assert "compiled attack" in trainer.shortcuts.split("Off")[0]


def test_a_compiled_attack_that_is_weaker_is_dropped_and_named(monkeypatch):
    def backwards(model, loss, *arguments):
        return descent.step(model, lambda *pair: -loss(*pair), *arguments)

    monkeypatch.setattr(torch, "compile", lambda function, **_: backwards if function is descent.step else function)
    with pytest.warns(UserWarning, match="runs uncompiled"):
        trainer = trainer_for(create_model("small_cnn", 3, width=4), eps=8 / 255, max_iter=1, compile=True)
    assert "compiled attack (compiled, it weakens the attack)" in trainer.shortcuts


def test_a_run_prints_and_stores_its_shortcuts_once(data, tmp_path, capsys):
    words = f"train cpu --data {data} --model helpers:Awkward --epochs 2 --out {tmp_path}".split()
    assert main(words) == 0
    (line,) = re.findall("Shortcuts on.*", "".join(capsys.readouterr()))
    assert line == Run.open(tmp_path).shortcuts
    assert "channels-last (the model fails with it: view size" in line


def test_unfused_attention_gives_the_same_gradient():
    model = create_model("test_vit", 3, input_shape=(3, 32, 32)).eval()
    assert Survey(model, X).tokens == 5
    with cpu.unfused_attention():
        ours = descent.input_gradient(model, losses.margin, X, Y)
    torch.testing.assert_close(ours, descent.input_gradient(model, losses.margin, X, Y))


def test_the_modern_recipe_is_wangs_method(data, tmp_path):
    def note(module, inputs):
        if isinstance(module, nn.BatchNorm2d):
            momenta.add(module.momentum)
            if not module.weight.requires_grad and module.training:
                in_the_attack.append(module.track_running_stats)

    momenta, in_the_attack, starts = set(), [], []
    recipe = load_recipe("modern", data=str(data), model="wrn_10_1_silu", epochs=1, crop=0, validation_size=0)
    with nn.modules.module.register_module_forward_pre_hook(note), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Adversary, "ascend", lambda _, __, ___, ball, start, ____: starts.append(start - ball.centre) or start
        )
        run = train(recipe, tmp_path, device="cpu", progress=False)
    assert (momenta, set(in_the_attack), run.history()[0]["s2o"]) == ({0.01}, {False}, 0)
    assert starts[0].abs().mean().item() == pytest.approx(recipe.eps / 2, rel=0.1)


@pytest.mark.parametrize(
    ("side", "channels", "options", "tiled"),
    [
        (4, (256, 272), {}, True),
        (8, (512, 512), {"bias": False}, True),
        (4, (256, 256), {"padding_mode": "reflect"}, False),
        (4, (256, 256), {"stride": 2}, False),
        (5, (512, 512), {}, False),
    ],
)
def test_a_rounded_convolution_agrees_with_float64_and_follows_its_weights(side, channels, options, tiled):
    torch.manual_seed(0)
    layer = nn.Conv2d(*channels, 3, padding=1, **options).requires_grad_(False)
    quick, x = Rounded(layer, torch.channels_last), torch.randn(2, channels[0], side, side, requires_grad=True)
    for _ in range(2):
        for parameter in layer.parameters():
            parameter.normal_(std=1 if parameter.ndim == 1 else 0.02)
        quick.refresh()
        with torch.autocast("cpu", torch.bfloat16):
            ours = quick(x)
        exact = copy.deepcopy(layer).double()(x.double())
        direction = torch.randn_like(exact)
        slopes = [torch.autograd.grad((output * direction).sum(), x)[0] for output in (ours, exact)]
        for rough, right in ((ours, exact), slopes):
            assert (rough - right).norm() < 0.01 * right.norm()
    assert list(quick._weights) == [tiled]
    assert torch.equal(quick(x), layer(x))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the limits are glibc's")
@pytest.mark.parametrize(("variable", "limits"), [("OTHER", [2**25, 2**31 - 1, 2**26]), ("MALLOC_TRIM_THRESHOLD_", [])])
def test_the_heap_is_kept_for_one_block_unless_the_user_tunes_it(variable, limits, monkeypatch):
    library = mock.Mock()
    monkeypatch.setattr(os, "environ", {variable: "1"})
    monkeypatch.setattr(cpu.ctypes, "CDLL", lambda _: library)
    with pytest.raises(KeyError), cpu.kept_heap():
        raise KeyError
    assert [call.args[1] for call in library.mallopt.call_args_list] == limits


@pytest.mark.parametrize("variant", ["centre", "log_determinant", "output_factor"])
def test_each_variant_of_laplace_trains_in_bfloat16(variant):
    options = {"eps": 0.05, "max_iter": 1, "amp": True, "laplace": {variant: True}}
    trainer = AdversarialTrainerS2O(classifier_for(cnn()), **options)
    trainer.fit(*blobs(32), nb_epochs=1, verbose=False)
    assert 0 < abs(trainer.history[0]["s2o"]) < 1e3
