import itertools
import json
import math

import numpy as np
import pytest
import torch
import torchattacks
from helpers import Wrapped, blobs, classifier_for, cnn, fitted, footprint, linear_problem, worst_margins
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from torch.utils.data import DataLoader, TensorDataset

from art_s2o import Report, evaluate, transfer
from art_s2o.attacks import FGSM, PGD
from art_s2o.evaluation.report import wilson_interval
from art_s2o.network import Normalized

EPS = 0.13


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize(("classes", "uneven"), [(2, False), (3, False), (10, False), (100, False), (100, True)])
def test_fast_is_exact_on_linear_models(classes, uneven, norm):
    model, x, y, eps = linear_problem(classes, norm, uneven)
    report = evaluate(model, x, y, eps=eps, norm=norm)
    assert torch.equal(report.robust, worst_margins(model, x, y, eps, norm) < 0)
    assert 0.2 < report.robust_accuracy < 0.8
    assert report.warnings == []


def test_passes_follow_the_need_and_not_the_class_count():
    def passes(model, x, y, eps):
        report = evaluate(model, x, y, eps=eps)
        return sum(report.passes) / int(report.robust.sum())

    assert passes(*linear_problem(1000, "Linf")) < 2 * passes(*linear_problem(10, "Linf"))
    model, x, y, _ = linear_problem(2, "Linf")
    x, y = x[:1].clamp(0.3, 0.7).expand(200, -1), model(x[:1].clamp(0.3, 0.7)).argmax(1).expand(200)
    limit = (model(x[0]).diff().abs() / model.weight.diff(dim=0).abs().sum()).item()
    assert passes(model, x, y, 0.995 * limit) > 4 * passes(model, x, y, 0.2 * limit)


def test_report_holds_checked_examples_and_the_call_leaves_no_trace(trained):
    model, x, y = trained
    model.train()[0].bias.requires_grad_(False)
    y[:5], before = (y[:5] + 1) % 3, footprint(model)
    with torch.inference_mode(), torch.autocast("cpu"):
        report = evaluate(model, x, y, eps=EPS)
    assert footprint(model) == before
    assert 0 < report.robust_accuracy < report.clean_accuracy == 55 / 60
    assert torch.equal(model.eval()(report.adversarial.clone()).argmax(1) == y, report.robust)
    assert (report.adversarial - x).abs().max() <= EPS + 1e-6
    assert torch.equal(report.adversarial[report.robust | ~report.correct], x[report.robust | ~report.correct])
    assert report.warnings == []
    assert report.worst_class.robust_accuracy == min(report.robust[y == k].double().mean() for k in range(3))


def test_every_form_of_input_gives_the_same_verdicts(trained):
    model, x, y = trained
    pixels = (x * 255).byte()
    first = evaluate(model, pixels / 255, y, eps=EPS)
    dataset = TensorDataset(pixels, y)
    classifier = classifier_for(Normalized(model, [-2.0], [4.0]), preprocessing=(0.5, 0.25))
    for arguments in (
        (model, pixels.numpy(), np.eye(3)[y]),
        (model, dataset),
        (model, DataLoader(dataset, 7, shuffle=True, drop_last=True)),
        (classifier, (pixels / 255).double(), y.int()),
        (torch.compile(fitted()[0].double()), pixels, y),
    ):
        report = evaluate(*arguments, eps="0.13", norm=np.inf, keep_adversarial=False)
        assert report.robust.tolist() == first.robust.tolist()
        assert report.setup["data_fingerprint"] == first.setup["data_fingerprint"]
        assert report.adversarial is None


@pytest.mark.parametrize(("classes", "names"), [(2, ["apgd-ce", "fab-t"]), (5, ["apgd-ce", "apgd-t", "fab-t"])])
def test_standard_picks_a_valid_subset(classes, names):
    model, x, y, eps = linear_problem(classes, "L2", count=12)
    scaled = Normalized(model, -5.0, 10.0)
    report = evaluate(scaled, 10 * x - 5, y, eps=10 * eps, norm=2, bounds=(-5, 5), attacks="standard")
    assert [tally.name for tally in report.attacks] == names
    assert torch.equal(report.robust, worst_margins(model, x, y, eps, "L2") < 0)
    assert not report.standard
    assert "not standard" in report.warnings[0]
    assert "AutoAttack" not in str(report)


def test_paper_suite_scores_each_attack_alone(trained):
    report = evaluate(*trained, eps=EPS, attacks="paper")
    assert list(report.attack_accuracy) == ["FGSM", "PGD-20", "PGD-100", "CW-20"]
    assert report.robust_accuracy <= min(report.attack_accuracy.values())
    assert report.attack_accuracy["FGSM"] == evaluate(*trained, eps=EPS, attacks=FGSM(EPS)).robust_accuracy


@settings(max_examples=10)
@given(st.lists(st.sampled_from(["fgsm", "bim-3", "mifgsm-2", "pgd-2:restarts=2", "cw-3"]), min_size=2, max_size=3))
def test_adding_an_attack_never_raises_robust_accuracy(names):
    model, (x, _) = cnn(), blobs(30, noise=0.5)
    y = model.eval()(x).argmax(1)
    fewer, more = (evaluate(model, x, y, eps=0.1, attacks=attacks).robust for attacks in (names[:-1], names))
    assert (more <= fewer).all()


@pytest.mark.parametrize(
    "attack",
    [
        "deepfool",
        "cw-l2:max_iter=5,initial_const=100,learning_rate=0.5",
        PGD(0.5),
        lambda model, x, y: x * torch.nan,
        lambda model, x, y: x - 2,
    ],
)
def test_examples_over_budget_are_counted_and_never_succeed(attack, trained):
    model, x, y = trained
    report = evaluate(model, x[:6], y[:6], eps=0.001, attacks=attack)
    assert report.robust_accuracy == 1
    assert report.rejected > 0
    assert any("over budget" in warning for warning in report.warnings)


def test_transfer_table(trained):
    model, x, y = trained
    other = cnn(seed=5).eval()
    table = transfer({"fitted": model, "other": other}, x, y, eps=EPS, attack="fgsm", batch_size=25)
    examples = FGSM(EPS)(other, x, y)
    assert table.accuracy["other"]["fitted"] == (model(examples).argmax(1) == y).double().mean()
    assert table.accuracy["fitted"]["fitted"] == evaluate(model, x, y, eps=EPS, attacks="fgsm").robust_accuracy
    assert table.rate["fitted"]["fitted"] == 1
    assert "other" in str(table)


@pytest.mark.parametrize("attacks", ["fast", "fgsm", lambda model, x, y: x])
def test_the_curve_meets_the_headline_and_never_rises(attacks):
    model, x, y, eps = linear_problem(4, "Linf")
    report = evaluate(model, x, y, eps=eps, attacks=attacks, curve=True)
    exact = {r: (worst_margins(model, x, y, r, "Linf") < 0).double().mean().item() for r, _ in report.curve}
    accuracies = [accuracy for _, accuracy in report.curve]
    assert dict(report.curve) == exact | {eps: report.robust_accuracy}
    assert (len(accuracies), accuracies) == (7, sorted(accuracies, reverse=True))
    assert torch.equal(model(report.adversarial).argmax(1) == y, report.robust)


def test_resumes_only_from_its_own_state(trained, tmp_path):
    model, x, y = trained
    calls, limit = itertools.count(), math.inf

    def count(x):
        if next(calls) > limit:
            raise KeyboardInterrupt
        return x

    def run(x=x, eps=EPS, state=tmp_path):
        start = next(calls)
        return evaluate(watched, x, y, eps=eps, chunk_size=20, state=state, prepare=False), next(calls) - start

    watched = Wrapped(model, count)
    whole, cost = run(state=None)
    limit, before = next(calls) + 0.9 * cost, footprint(model)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert footprint(model) == before
    limit = math.inf
    resumed, rest = run()
    assert rest < 0.6 * cost
    assert torch.equal(resumed.adversarial, whole.adversarial)
    assert run()[1] < 15 < min(run(eps=0.12)[1], run(x.flip(1))[1])
    model[7].bias.data[0] += 1e-6
    assert run()[1] > 15


def test_running_out_of_memory_lowers_the_batch_size(trained):
    model, x, y = trained

    def small_only(x):
        if len(x) > 20:
            raise torch.OutOfMemoryError("out of memory")
        return x

    report = evaluate(Wrapped(model, small_only), x, y, eps=EPS)
    assert report.setup["batch_size"] == 16
    assert torch.equal(report.robust, evaluate(model, x, y, eps=EPS).robust)


def test_report_round_trips_and_renders(trained, tmp_path):
    report = evaluate(*trained, eps=EPS, bounds=(-math.inf, math.inf), curve=[0.05], class_names=["<script>", "b", "c"])
    report.save(tmp_path / "report.json")
    report.save_html(tmp_path / "report.html", "<b>")
    assert str(Report.load(tmp_path / "report.json")) == str(report)
    record = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    page = (tmp_path / "report.html").read_text()
    assert page.count("data:image/png") == 3 * len(report.examples) > 0
    assert not any(text in page for text in ("<script>", "<b></", "http"))
    (tmp_path / "report.json").write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        Report.load(tmp_path / "report.json")


@pytest.mark.parametrize("successes", [0, 7, 50])
def test_interval(successes):
    assert wilson_interval(successes, 50) == pytest.approx(binomtest(successes, 50).proportion_ci(method="wilson"))


def normalizing_attack():
    attack = torchattacks.PGD(cnn())
    attack.set_normalization_used([0.5] * 3, [0.2] * 3)
    return attack


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": "autoattack"}, "unknown attack"),
        ({"attacks": "apgd-t"}, "at least 4 classes"),
        ({"attacks": "art.DeepFool:steps=1"}, "no option 'steps'"),
        ({"attacks": "pgd:targeted=true"}, "targeted"),
        ({"attacks": normalizing_attack()}, "set_normalization_used"),
        ({"attacks": lambda model, x, y: x[:1]}, "returned"),
        ({"bounds": (0, 0.5)}, "outside the bounds"),
        ({"norm": 3}, "norm must be"),
    ],
)
def test_mistakes_name_their_cause(options, message, trained):
    with pytest.raises(ValueError, match=message):
        evaluate(*trained, eps=EPS, **options)
