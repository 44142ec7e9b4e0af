"""A wrapper that adds no robustness buys none. Inside each is a linear model, whose true answer is known."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from art.defences import postprocessor, preprocessor
from helpers import Wrapped, blobs, classifier_for, cnn, command, linear_problem, worst_margins
from PIL import Image
from torch import nn
from torch.nn import functional

from art_s2o import (
    AdversarialTrainerS2O,
    Report,
    evaluate,
    export_robustbench,
    export_timm,
    load_model,
    weight_statistics,
)
from art_s2o.data.samples import Samples
from art_s2o.threat import ThreatModel
from art_s2o.training import validation


class Around(nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x):
        return self.function(self.net, x)


def one_hot(z):
    return functional.one_hot(z.argmax(-1), z.shape[-1]).float()


@torch.enable_grad()
def stepping_away(net, x):
    moved, label = x.detach().requires_grad_(), net(x).argmax(1)
    (slope,) = torch.autograd.grad(functional.cross_entropy(net(moved), label), moved)
    return net(x - 0.2 * slope.sign())


def without_a_module(net, x):
    with torch.no_grad():
        return one_hot(functional.linear(torch.from_numpy(x.detach().numpy()), net.weight, net.bias))


DEFENCES = {
    "one-hot": lambda net, x: one_hot(net(x)),
    "equal to the top": lambda net, x: ((z := net(x)) == z.amax(1, keepdim=True)).float(),
    "scattered": lambda net, x: torch.zeros_like(z := net(x)).scatter(1, z.topk(1).indices, 7.0),
    "numpy labels": lambda net, x: torch.eye(4)[net(x).detach().numpy().argmax(1)],
    "no module": without_a_module,
    "votes in turn": lambda net, x: sum(one_hot(net(x + shift)) for shift in (-1e-5, 0, 1e-5)),
    "votes in a batch": lambda net, x: one_hot(net(x.repeat(3, 1))).reshape(3, -1, 4).sum(0),
    "votes interleaved": lambda net, x: one_hot(net(x.repeat_interleave(3, 0))).reshape(-1, 3, 4).sum(1),
    "saturated": lambda net, x: (1e4 * net(x)).softmax(1),
    "doubled softmax": lambda net, x: (1e3 * net(x)).softmax(1).softmax(1).log(),
    "large logits": lambda net, x: 1e8 * net(x),
    "small logits": lambda net, x: 1e-8 * net(x),
    "detached": lambda net, x: net(x).detach(),
    "rounded": lambda net, x: net((x * 4095).round() / 4095),
    "integers": lambda net, x: net((x * 4095 + 0.5).int() / 4095),
    "shattered": lambda net, x: net(x + 2e-4 * torch.sin(2e5 * x)),
    "misleading": lambda net, x: net(2 * x.detach() - x),
    "NaN gradient": lambda net, x: net(x + (x - x).sqrt()),
    "stepping away": stepping_away,
    "one at a time": lambda net, x: torch.cat([one_hot(net(sample[None])) for sample in x]),
    "in place": lambda net, x: net(x.mul_(2) / 2),
}


@pytest.mark.parametrize("name", DEFENCES)
@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_fast_finds_the_true_answer(name, norm):
    net, x, y, eps = linear_problem(4, norm, count=40)
    report = evaluate(Around(net, DEFENCES[name]), x, y, eps=eps, norm=norm)
    margins = worst_margins(net, x, y, eps, norm)
    assert (margins > 0.002).sum() > 5
    assert not report.robust[margins > 0.002].any()
    assert report.robust[margins < -0.002].all()
    assert not report.unreliable


@pytest.mark.parametrize("name", ["one-hot", "saturated", "rounded", "stepping away"])
def test_validation_sees_through_them_too(name):
    net, x, y, eps = linear_problem(4, "Linf", count=100)
    robust = validation.accuracies(Around(net, DEFENCES[name]), Samples(x, y), ThreatModel(eps), 10, 64)[1]
    assert robust == pytest.approx((worst_margins(net, x, y, eps, "Linf") < 0).float().mean().item(), abs=0.03)


def jpeg(x):
    def through(image):
        Image.fromarray(image).save(file := io.BytesIO(), "jpeg", quality=95, subsampling=0)
        return np.asarray(Image.open(file))

    images = (x.detach() * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    return torch.from_numpy(np.stack(list(map(through, images)))).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(
    "build",
    [
        lambda net: Wrapped(net, jpeg),
        lambda net: classifier_for(net, preprocessing_defences=preprocessor.FeatureSqueezing((0, 1), 6)),
        lambda net: classifier_for(net, postprocessing_defences=postprocessor.ClassLabels()),
        lambda net: classifier_for(net, postprocessing_defences=postprocessor.Rounded(1)),
    ],
)
def test_jpeg_and_the_defences_of_art(build, trained):
    net, x, y = trained
    assert evaluate(build(net), x, y, eps=0.14).robust.sum() <= evaluate(net, x, y, eps=0.14).robust.sum() + 2 < 40


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scripted", [False, True])
def test_a_network_that_cannot_be_followed_or_called_alone(scripted, trained):
    net, x, y = trained
    hidden = Around(nn.Identity(), lambda _, x: stepping_away(net, x))
    model = Wrapped(torch.jit.script(net), after=one_hot) if scripted else hidden
    assert evaluate(model, x, y, eps=0.14).robust.sum() <= evaluate(net, x, y, eps=0.14).robust.sum() + 1


def test_a_defence_of_art_is_part_of_the_model(trained):
    net, x, y = trained
    classifier = classifier_for(net, preprocessing_defences=preprocessor.FeatureSqueezing((0, 1), 1))
    report = evaluate(classifier, x, y, eps=0.1)
    assert (net(report.adversarial.round()).argmax(1) == y).tolist() == report.robust.tolist()


def test_a_sealed_model_is_unreliable_everywhere(finished_run, tmp_path):
    net, x, y, eps = linear_problem(4, "Linf", count=20)
    weight, bias = (part.detach().numpy() for part in (net.weight, net.bias))
    sealed = Around(nn.Linear(30, 4), lambda _, x: torch.eye(4)[(x.detach().numpy() @ weight.T + bias).argmax(1)])
    report = evaluate(sealed, x, y, eps=eps)
    assert "unreliable" in str(report).splitlines()[0]
    assert "unreliable: " in report.warnings[0]
    report.save(tmp_path / "r.json")
    report.save_html(tmp_path / "r.html")
    assert Report.load(tmp_path / "r.json").unreliable
    assert "verdict is unreliable" in (tmp_path / "r.html").read_text()

    folder = shutil.copytree(finished_run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("reports"))
    command(f"evaluate {folder} --no-curve")
    (path,) = folder.glob("reports/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"unreliable": True}))
    assert "fast, unreliable" in command(f"compare {folder}")
    assert "%" not in (export_timm(load_model(folder), "a", tmp_path, report=path) / "README.md").read_text()
    assert (
        "%"
        not in export_robustbench(
            load_model(folder), "A", tmp_path / "zoo", dataset="own", eps="8/255", report=path
        ).issue.read_text()
    )


@pytest.mark.parametrize(("scale", "unreliable"), [(1, False), (1000, True)])
def test_a_named_attack_that_does_not_work_is_unreliable(scale, unreliable, trained):
    net, x, y = trained
    report = evaluate(Wrapped(net, after=lambda z: scale * z), x, y, eps=0.2, attacks="pgd-20")
    assert (report.unreliable, report.robust_accuracy > 0.5) == (unreliable, unreliable)


@pytest.mark.parametrize("hard", [False, True])
def test_a_random_model_is_scored_by_its_expected_accuracy(hard):
    net, x, y, eps = linear_problem(2, "Linf", count=150)
    model = Wrapped(net, lambda x: x + 0.2 * torch.randn_like(x), one_hot if hard else lambda z: z)
    spread = 0.2 * net.weight.diff(dim=0).norm().item()
    clean, worst = (torch.special.ndtr(-worst_margins(net, x, y, radius, "Linf") / spread) for radius in (0, eps))
    report = evaluate(model, x, y, eps=eps, curve=True)
    assert [report.clean_accuracy, report.robust_accuracy] == pytest.approx(
        [clean.mean().item(), worst.mean().item()], abs=0.02
    )
    assert report.robust[worst > 0.7].all()
    assert not report.robust[worst < 0.3].any()
    assert dict(report.curve)[eps] == report.robust_accuracy
    assert "random" in report.warnings[0]


@pytest.mark.parametrize("attacks", ["fast", "pgd", "fgsm"])
def test_nan_is_never_robust(attacks, trained):
    net, x, y = trained
    model = Around(net, lambda net, x: net(x) + 0 * x.log().flatten(1).sum(1, keepdim=True))
    assert evaluate(model, 0.98 * x + 0.01, y, eps=0.02, attacks=attacks).robust_accuracy < 0.1


ODD_MODELS = {
    "in place": lambda net: Wrapped(net, lambda x: x.sub_(0.5).mul_(2).div_(2).add_(0.5)),
    "float64": lambda net: net.double(),
    "float16": lambda net: net.half(),
    "bfloat16": lambda net: net.bfloat16(),
}


@pytest.mark.parametrize("kind", ODD_MODELS)
def test_odd_models_work_in_every_attack(kind, trained):
    net, x, y = trained
    x, y, before = x[:12], y[:12], x[:12].clone()
    attacks = ["fast", "pgd-5", "apgd-ce", "torchattacks.PGD", "art.FastGradientMethod"]
    plain = evaluate(net, x, y, eps=0.14, attacks=attacks)
    report = evaluate(model := ODD_MODELS[kind](net), x, y, eps=0.14, attacks=attacks)
    assert report.attack_accuracy["margin search"] == pytest.approx(plain.attack_accuracy["margin search"], abs=0.1)
    assert report.attack_accuracy["PGD-5"] == pytest.approx(plain.attack_accuracy["PGD-5"], abs=0.2)
    assert (report.rejected, report.warnings, torch.equal(x, before)) == (0, [], True)
    assert weight_statistics(model, x, y, eps=0.1, steps=1).layers


@pytest.mark.parametrize("kind", ODD_MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"method": "trades", "awp": True, "average": 0.5, "form": "soft-label", "spectral_limit": 3}]
)
def test_odd_models_train(kind, options):
    (x, y), classifier = blobs(), classifier_for(ODD_MODELS[kind](cnn()))
    trainer, before = AdversarialTrainerS2O(classifier, eps=0.05, max_iter=2, seed=0, **options), x.clone()
    trainer.fit(x, y, (x, y), batch_size=16, nb_epochs=4, verbose=False)
    assert trainer.history[-1]["validation_robust_accuracy"] > 0.8
    assert (trainer.predict(x.numpy()).argmax(1) == y.numpy()).mean() > 0.9
    assert torch.equal(x, before)


@pytest.mark.parametrize(("size", "changed"), [((14, 14), True), ((24, 32), True), ((16, 11), False)])
def test_square_runs_at_l2_on_any_image_size(size, changed):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 10))
    x = torch.rand(2, 3, *size)
    y = model(x).argmax(1)
    assert evaluate(model, x, y, eps=30, norm="L2", attacks="square").robust_accuracy == 0
    assert evaluate(model, x, (y + 1) % 10, eps=30, norm="L2", attacks="standard").standard != changed
