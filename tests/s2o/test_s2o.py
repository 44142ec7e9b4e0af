import copy

import pytest
import timm
import torch
import torchvision
from helpers import Awkward, blobs, cnn
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.functional import cross_entropy

from art_s2o import S2OCriterion, S2ORegularizer, load_model
from art_s2o.attacks import PGD
from art_s2o.data.sources import open_split
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train
from art_s2o.s2o import laplace, measures, soft_label
from art_s2o.threat import ThreatModel
from art_s2o.training import validation

FORMS = ["laplace", "soft-label"]


def plain_penalty(factor, variances):
    d = len(factor)
    inverse = torch.linalg.inv(factor + 0.03 * factor.diag().mean() * torch.eye(d))
    correlation = inverse / torch.outer(inverse.diag(), inverse.diag()).sqrt()
    spread = sum(max(0, torch.log(0.3 / (v / variances.mean() + 0.01))) for v in variances) / d
    eigenvalues = torch.linalg.eigvalsh(factor)
    collapse = -((eigenvalues / eigenvalues.mean() + 0.03) / 1.03).log().mean()
    return (correlation.square().sum() - d) / d + spread + 0.15 * collapse


def plain_labels(logits):
    classes, gram = logits.shape[1], sum(torch.outer(z, z) for z in logits.detach())
    share, labels = min(2 / classes, 0.5), torch.zeros(classes, classes).double()
    for i in range(classes):
        gaps = [0 if i == j else gram[i].abs().max() - gram[i, j].abs() for j in range(classes)]
        for j in range(classes):
            labels[i, j] = share if i == j else (1 - share) * gaps[j] / sum(gaps)
    return labels


def penalized(s2o, model, x, y):
    with s2o.record():
        logits = model(x)
    return s2o(cross_entropy(logits, y), y)


@pytest.mark.parametrize(("rows", "width", "scale"), [(10, 14, 1), (40, 14, 0.01), (40, 300, 1)])
def test_laplace_has_the_running_value_and_the_batch_gradient(rows, width, scale):
    state, running, weight = {}, 0, torch.full((3, width), float(scale))
    for count in range(1, 25):
        features = (torch.randn(rows, width).relu() * torch.linspace(0.1, 2, width)).requires_grad_()
        exact = features.detach().double().requires_grad_()
        batch = torch.cov(exact.T, correction=0)
        share, recent = max(1 / count, min(0.05, rows / (5 * width))), min(1, rows / 32)
        change = batch - batch.detach()
        running = (1 - share) * running + share * batch.detach()
        variances = ((1 - recent) * running + recent * batch.detach()).diag()
        gain = min(1, (variances.mean() * weight[0].square().sum()).sqrt()) * min(1, width / 256)
        ours = laplace.running_penalty(features[None], weight, state, laplace.Variant())
        plain = plain_penalty(running + change, variances + change.diag())
        assert ours.item() == pytest.approx(plain.item(), rel=1e-3)
        expected = gain * torch.autograd.grad(plain, exact)[0]
        assert (torch.autograd.grad(ours, features)[0] - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"groups": 2, "padding": "same", "dilation": 2}])
def test_rows_of_a_convolution_reproduce_it(options):
    layer, x = nn.Conv2d(4, 6, 3, bias=False, **options), torch.randn(2, 4, 7, 7)
    products = laplace.input_rows(layer, x) @ layer.weight.reshape(layer.groups, 6 // layer.groups, -1).mT
    assert torch.allclose(products.transpose(0, 1).flatten(1), layer(x).permute(0, 2, 3, 1).flatten(0, 2), atol=1e-5)


def test_soft_label_is_the_authors_formula_over_both_batches():
    model, y = nn.Linear(6, 5).double(), torch.randint(5, (12,))
    s2o = S2ORegularizer(model, "soft-label", 0.3)
    with s2o.record():
        both = [model(torch.randn(12, 6).double()) for _ in range(2)]
    terms = [torch.xlogy(plain_labels(z)[y], plain_labels(z)[y] / z.softmax(1)).sum(1).mean() for z in both]
    fit = cross_entropy(both[1], y)
    assert s2o(fit, y).item() == pytest.approx((0.7 * fit + 0.15 * sum(terms)).item())
    assert S2OCriterion(alpha=0.3)(both[1], y).item() == pytest.approx((0.7 * fit + 0.3 * terms[1]).item())
    assert torch.allclose(soft_label.soft_label_loss(both[0], torch.eye(5)[y]), terms[0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("batch", "width", "classes", "dead", "autocast"),
    [
        (4, 64, 10, 0, False),
        (1, 16, 3, 0, False),
        (8, 16, 2, 8, False),
        (8, 16, 3, 16, False),
        (8, 2048, 1000, 0, True),
    ],
)
def test_stays_finite(form, batch, width, classes, dead, autocast):
    model = nn.Sequential(nn.Linear(5, width), nn.ReLU(), nn.Linear(width, classes))
    model[0].bias.data[:dead] = -100
    s2o = S2ORegularizer(model, form)
    for y in (torch.randint(classes, (batch,)), torch.rand(batch, classes).softmax(1)):
        with torch.autocast("cpu", enabled=autocast):
            loss = penalized(s2o, model, torch.rand(batch, 5), y)
        loss.backward()
        assert loss.isfinite()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_laplace_lowers_the_correlation_and_survives_an_overflow():
    model, (x, y) = cnn(), blobs()
    s2o, optimizer, values = S2ORegularizer(model, decay=0.5), torch.optim.SGD(model.parameters(), 2), []
    penalized(s2o, model, x, y)
    penalized(s2o, model.eval(), x * torch.inf, y)
    for _ in range(100):
        with s2o.record():
            model(x)
        optimizer.zero_grad()
        (penalty := s2o.penalty()).backward()
        optimizer.step()
        values.append(penalty.item())
    assert values[-1] < 0.6 * values[0]


def test_state_is_restored(tmp_path):
    model, (x, y) = cnn(), blobs()
    first, second, fresh = (S2ORegularizer(model, layers=["5", "7"]) for _ in range(3))
    penalized(first, model, x[:40], y[:40])
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    losses = [penalized(s2o, model, x[40:], y[40:]) for s2o in (first, second, fresh)]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("resnet10t", ["fc"]),
        ("test_vit", ["head"]),
        ("convnext_atto", ["head.fc"]),
        ("tiny_vit_5m_224", ["head.fc"]),
        ("coatnet_pico_rw_224", ["head.fc"]),
        ("mobilenetv3_small_050", ["classifier"]),
        ("vgg11", ["head.fc"]),
        ("inception_next_atto", ["head.fc2"]),
        ("resnetv2_18", ["head.fc"]),
        ("dpn48b", ["classifier"]),
        ("dla46_c", ["fc"]),
        ("deit_tiny_distilled_patch16_224", ["head", "head_dist"]),
        ("efficientformerv2_s0", ["head", "head_dist"]),
        ("levit_128s", ["head.linear", "head_dist.linear"]),
        ("repvit_m0_9", ["head.head.l", "head.head_dist.l"]),
    ],
)
def test_timm_heads(name, layers):
    if name == "vgg11":  # 130 million weights: the search alone
        with torch.device("meta"):
            assert S2ORegularizer(timm.create_model(name)).layers == layers
        return
    model = timm.create_model(name, num_classes=5)
    side = model.pretrained_cfg["input_size"][1] if model.pretrained_cfg["fixed_input_size"] else 64
    s2o = S2ORegularizer(model)
    with s2o.record():
        model(torch.rand(2, 3, side, side))
    assert s2o.layers == layers
    assert s2o.penalty().isfinite()


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (torchvision.models.resnet18, "fc"),
        (torchvision.models.squeezenet1_1, "classifier.1"),
        (torchvision.models.mobilenet_v3_small, "classifier.3"),
        (lambda: torchvision.models.googlenet(init_weights=False), "fc"),
        (Awkward, "head"),
        (cnn, "7"),
    ],
)
def test_other_heads(build, layer):
    model = build()
    s2o = S2ORegularizer(model)
    with s2o.record():
        model(torch.rand(2, 3, 64, 64))
    assert s2o.layers == [layer]
    assert s2o.penalty().requires_grad


@pytest.mark.parametrize("form", FORMS)
def test_is_never_silently_off(form):
    model, (x, y) = cnn(), blobs(8)
    s2o = S2ORegularizer(model, form)
    with pytest.raises(RuntimeError, match="recorded nothing"):
        s2o(torch.zeros(()), y)
    with s2o.record():
        model(PGD(0.1, steps=3)(model, x, y))
    with pytest.raises(RuntimeError, match="run the attack before"):
        s2o(torch.zeros(()), y)
    with torch.no_grad(), pytest.raises(RuntimeError, match="no gradient"):
        penalized(s2o, model, x, y)
    assert penalized(S2ORegularizer(model, form, 0), model, x, y) == cross_entropy(model(x), y)


def test_bad_layers():
    with pytest.raises(ValueError, match="no Linear or Conv2d head"):
        S2ORegularizer(timm.create_model("test_resnet", num_classes=0))
    with pytest.raises(ValueError, match="'1' is not a Linear"):
        S2ORegularizer(cnn(), layers="1")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [cnn, Awkward])
def test_with_ema_mixup_and_a_model_compiled_and_called_before(form, build):
    torch._dynamo.reset()
    model, (x, y), graphs = build(), blobs(8), []
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    compiled(x)
    x, y = Mixup(mixup_alpha=1.0, num_classes=3)(x, y)
    regularizers, counts = [S2ORegularizer(m, form) for m in (compiled, twin)], []
    for _ in range(4):
        losses = []
        for s2o, module in zip(regularizers, (compiled, twin), strict=True):
            with s2o.record():
                module(x / 2)
                logits = module(x)
            losses.append(s2o(SoftTargetCrossEntropy()(logits, y), y).item())
        ema = ModelEmaV3(model)
        ema.update(model)
        ema(x), compiled(x)
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
        counts.append(len(graphs))
    assert counts[-1] == counts[1]


@pytest.mark.parametrize("form", FORMS)
def test_timm_task_attacks_in_pixel_units(form):
    from art_s2o.adapters.timm import S2OTask

    model, (x, y), seen = timm.create_model("test_resnet", num_classes=3), blobs(8, shape=(3, 32, 32)), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    task = S2OTask(model, form=form, attack=PGD("4/255", steps=2), mean=[0.5] * 3, std=[0.2] * 3, verbose=False)
    task.setup_ema()
    result = task((x - 0.5) / 0.2, y)
    result["loss"].backward()
    task.update_ema()
    assert (seen[-1] * 0.2 + 0.5 - x).abs().max().item() == pytest.approx(4 / 255, rel=1e-3)
    assert result["loss"] != cross_entropy(result["output"], y)
    assert ("task_state" in task.get_checkpoint_state()) == (form == "laplace")


def test_faint_features_do_not_blow_up_the_gradient():
    def gradient(scale):
        rows = (scale * features).requires_grad_()
        return torch.autograd.grad(laplace.running_penalty(rows, weight, {}, laplace.Variant()), rows)[0]

    features, weight = torch.rand(1, 64, 16), nn.Linear(16, 10).weight
    assert gradient(1e-3).norm().item() == pytest.approx(gradient(0.1).norm().item(), rel=1e-2)


def test_no_unit_dies_at_a_high_learning_rate():
    """With small weights behind BatchNorm, a barrier on the running variances swings until units die."""
    body = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU())
    model, teacher = nn.Sequential(body, nn.Linear(256, 10)), torch.randn(32, 10)
    s2o, optimizer = S2ORegularizer(model, alpha=1.5), torch.optim.SGD(model.parameters(), 0.25, 0.9, weight_decay=1e-3)
    for _ in range(600):
        x = torch.randn(64, 32)
        optimizer.zero_grad()
        penalized(s2o, model, x, (x @ teacher + 4 * torch.randn(64, 10)).argmax(1)).backward()
        optimizer.step()
    features = body.eval()(torch.randn(2000, 32)).detach()
    assert measures.measure((features.T @ features)[None]).dead_units == 0


@pytest.mark.parametrize(("scale", "soft"), [(0.1, False), (0.7, False), (0.7, True), (9, False)])
def test_the_default_sets_in_with_the_fit(scale, soft):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    model[1].weight.data *= 3 * scale
    x = torch.randn(2000, 8)
    confidence, y = model(x).double().softmax(1).max(1)
    share = min(1, max(0, ((confidence.mean().item() - 1 / 4) / (3 / 4) - 0.25) / 0.05))
    gradients = []
    for s2o in (S2ORegularizer(model), S2ORegularizer(model, alpha=2, guard=0)):
        with s2o.record():
            model(x)
        gradients += torch.autograd.grad(s2o.penalty(torch.eye(4)[y] if soft else y), model[0].weight)
    torch.testing.assert_close(gradients[0], share * gradients[1], rtol=1e-3, atol=1e-7)
    assert [share == 0, 0 < share < 1, share == 1] == [scale == 0.1, scale == 0.7, scale == 9]


def test_a_run_that_underfits_is_the_run_without_s2o(tiny, tmp_path):
    runs = [
        train(tiny(alpha=alpha, lr=0.003, epochs=2), tmp_path / str(alpha), device="cpu", progress=False)
        for alpha in (None, 0, 3)
    ]
    default, without, constant = (run.weights("last").read_bytes() for run in runs)
    assert default == without != constant


@pytest.mark.parametrize(("batch_norm", "lr"), [(True, 0.1), (False, 0.03)])
def test_the_default_decorrelates_and_keeps_the_accuracy(tmp_path, batch_norm, lr):
    def outcome(alpha):
        network = {"width": 8, "features": 64, "batch_norm": batch_norm}
        recipe = load_recipe("digits", model_args=network, lr=lr, alpha=alpha, max_iter=2, validation_interval=25)
        model = load_model(train(recipe, tmp_path / str(alpha), device="cpu", progress=False).folder, "last")
        samples, threat = open_split("digits", "test")[0], ThreatModel(recipe.eps)
        return validation.head_measures(model, samples, threat, 256), validation.accuracies(
            model, samples, threat, 10, 256
        )

    (ours, accuracies), (control, control_accuracies) = outcome(None), outcome(0)
    assert ours["correlation"] < 0.85 * control["correlation"]
    assert all(own > other - 0.03 for own, other in zip(accuracies, control_accuracies, strict=True))


def test_the_default_trains_a_network_without_normalisation(tmp_path):
    plain = {"width": 8, "features": 64, "batch_norm": False}
    recipe = load_recipe("digits", model_args=plain, lr=0.03, epochs=8, max_iter=1, validation_interval=8, seed=1)
    last = train(recipe, tmp_path, device="cpu", progress=False).history()[-1]
    assert last["validation_clean_accuracy"] > 0.8
    assert last["dead_units"] <= 6
