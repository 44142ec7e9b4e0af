import math

import pytest
import timm
import torch
from helpers import blobs, cnn, footprint, matrix_of
from torch import nn
from torch.autograd.functional import hessian
from torch.nn.functional import cross_entropy

from art_s2o import weight_statistics
from art_s2o.cli import main
from art_s2o.network import Normalized
from art_s2o.network.layers import weight_layers
from art_s2o.s2o import laplace, measures
from art_s2o.s2o.products import MeanProduct
from art_s2o.spectral import PowerIteration
from art_s2o.statistics import WeightStatistics, kronecker, sampling
from art_s2o.statistics.curvature import output_factors
from art_s2o.statistics.lipschitz import growth


def corr(covariance):
    return covariance / torch.outer(covariance.diag(), covariance.diag()).sqrt()


def random_correlation(size):
    return corr(torch.cov(torch.randn(size, 2 * size + 3).double()))


def mlp(classes=3):
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(True), nn.Linear(5, classes))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(7, 5),
        nn.Conv2d(4, 6, 3, 2, 1),
        nn.Conv2d(4, 4, 2, groups=2, dilation=2),
        nn.Conv2d(4, 3, 3, 3, 1, padding_mode="reflect"),
    ],
)
def test_singular_values_of_the_explicit_matrix(layer):
    shape = (7,) if isinstance(layer, nn.Linear) else (4, 5, 5)
    matrix, iteration = matrix_of(layer, shape), PowerIteration(layer, shape, k=3)
    iteration(600)
    assert torch.allclose(iteration(1).double(), torch.linalg.svdvals(matrix)[:3], rtol=5e-3)
    assert torch.allclose(
        (matrix @ iteration.vectors.flatten(1).T.double()).norm(dim=0), iteration(0).double(), rtol=1e-4
    )


@pytest.mark.parametrize("name", ["0", "2"])
def test_factors_of_one_sample_give_the_exact_hessian(name):
    model, x, y = mlp().double(), torch.rand(1, 4).double(), torch.tensor([1])
    layers, weight = weight_layers(model), model.get_submodule(name).weight
    exact = hessian(lambda w: cross_entropy(torch.func.functional_call(model, {f"{name}.weight": w}, x), y), weight)
    inputs, outputs = measures.input_factors(model, layers, [x])[name][0], output_factors(model, layers, [x])[name][0]
    assert torch.allclose(torch.kron(outputs, inputs), exact.reshape(weight.numel(), -1))


@pytest.mark.parametrize(("classes", "tolerance"), [(3, 1e-6), (40, 0.15)])
def test_output_factor_of_a_convolution(classes, tolerance):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, classes)).double()
    x, exact = torch.randn(30, 2, 3, 3).double(), 0
    for output in model[0](x):
        full = hessian(lambda h: cross_entropy(model[1:](h[None]), torch.tensor([0])), output).reshape(3, 4, 3, 4)
        exact = exact + torch.einsum("ipjp->ij", full) / len(x)
    assert (output_factors(model, weight_layers(model), x.split(8))["0"][0] - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize(("groups", "lanczos"), [(1, False), (2, False), (1, True)])
def test_norms_of_the_explicit_matrix(groups, lanczos, monkeypatch):
    monkeypatch.setattr(kronecker, "_EXACT_WIDTH", 10 if lanczos else 1024)
    inputs, outputs = (torch.stack([random_correlation(size) for _ in range(groups)]) for size in (150, 3))
    full = torch.block_diag(*map(torch.kron, outputs, inputs))
    eigenvalues, entries = torch.linalg.eigvalsh(full), full.reshape(3 * groups, 150, 3 * groups, 150)
    sides = [torch.linalg.matrix_norm(torch.einsum(rule, entries), 2) for rule in ("ijik->jk", "ijkj->ik")]
    expected = [eigenvalues[-1], eigenvalues[0], eigenvalues.log().sum(), full.norm(), *sides]
    assert list(kronecker.norms(inputs, outputs)) == pytest.approx([value.item() for value in expected], rel=1e-3)


def test_measures_tell_collapse_from_decorrelation():
    assert measures.measure(torch.eye(8)[None]) == pytest.approx((0, 8, 0), abs=1e-5)
    assert measures.measure(torch.diag(torch.tensor([1.0, 1, 0, 0]))[None]) == pytest.approx((0, 2, 2), abs=1e-5)


def test_laplace_variants():
    rows, eye = torch.rand(1, 40, 6).double(), torch.eye(6)
    raw = rows[0].T @ rows[0] / 40
    plain = corr(torch.linalg.inv(raw + 0.03 * raw.diag().mean() * eye))
    penalty = laplace.running_penalty(
        rows, torch.ones(1, rows.shape[-1]), {}, laplace.Variant(centre=False, guard=0, log_determinant=True)
    )
    assert penalty.item() == pytest.approx((-plain.logdet() / 6 + laplace.spread(raw.diag())).item())
    assert laplace.output_penalty(torch.zeros(5, 4), 0.01).item() == pytest.approx(0, abs=1e-5)
    assert laplace.output_penalty(torch.tensor([[4.0, 4, 0, 0], [0, 0, 4, 4]]), 0.01) > 0.1


def test_sampler_finds_a_known_gaussian():
    columns = torch.tensor([[1, 0.5, 0], [0.5, 1, -0.4], [0, -0.4, 1]])
    rows = torch.block_diag(*[torch.tensor([[1, -0.4], [-0.4, 1]])] * 2)

    def curvature(shifts):
        return [rows.inverse() @ shifts[0] @ columns.inverse()]

    chain = sampling.Chain(
        [torch.zeros(1, 4, 3)], curvature, lambda s: float((s[0] * curvature(s)[0]).sum()) / 2, 12000, 0.05, 0.001
    )
    found = [kronecker.to_correlation(covariance, 0)[0].float() for covariance in chain.run()[0].finish()]
    assert torch.allclose(found[0], columns, atol=0.07)
    assert torch.allclose(found[1], rows, atol=0.07)
    assert len(chain.kept) > 0.9 * chain.proposed


def test_the_noise_floor_is_what_a_flat_loss_measures():
    chain = sampling.Chain([torch.zeros(1, 30, 40)], lambda s: [0 * s[0]], lambda _: 0.0, 100, 0.05, 0.1)
    found, floor = (
        kronecker.norms(*(kronecker.to_correlation(c, 0) for c in moments.finish())).frobenius
        for moments in (chain.run()[0], chain.control(chain.like[0]))
    )
    assert found == pytest.approx(floor, rel=0.03)
    assert floor > 1.05 * math.sqrt(1200)


def test_score_equals_the_plain_formulas():
    model, x, y = mlp(), torch.rand(50, 4), torch.arange(50) % 3
    result = weight_statistics(model, x, y, eps=0.05, steps=3, wrm_penalty=30, margin=2)
    weights, terms = [model[k].weight.detach().double() for k in (0, 2)], result.terms
    first, second = (torch.linalg.matrix_norm(weight, 2).item() for weight in weights)
    p, q, f = (
        first * second,
        first + first * second,
        (weights[0].norm() / first) ** 2 + (weights[1].norm() / second) ** 2,
    )
    slopes = torch.autograd.grad(cross_entropy(model(x.requires_grad_()), y, reduction="sum"), x)[0].norm(dim=1)
    kappa, radius = math.exp(terms.log_gradient_floor), 0.05 * 2
    assert 0 < kappa <= slopes.min() * 1.0001
    step = 2.5 / 3 * radius
    t = 2 * step * p * q / kappa
    growths = {
        "none": 0,
        "FGM": radius / kappa * p * q,
        "PGM": step / kappa * p * q * (1 - t**3) / (1 - t),
        "WRM": p * q / (30 - p * q),
    }
    spread = determinant = 0
    for streams in (list(layer.values()) for layer in result.layers.values()):
        high, low, size = (
            max(s.largest_eigenvalue for s in streams),
            min(s.smallest_eigenvalue for s in streams),
            math.prod(streams[0].shape),
        )
        k = size * (high - 1) / (high - low)
        floor = k * math.log(low) + (size - k) * math.log(high)
        assert floor <= min(s.log_determinant for s in streams)
        determinant += floor
        spread += max(s.column for s in streams) ** 0.5 + max(s.row for s in streams) ** 0.5
    for attack, amount in growths.items():
        psi = (x.detach().norm(dim=1).max() + radius * (attack != "none")) ** 2 * p**2 * (1 + amount) ** 2 * f
        plain = [
            ((psi * s**2 - d + math.log(50 / 0.05)) / (4 * 50)).log() / 2
            for s, d in ((2 + 2 * 5**0.5 + 3**0.5, 0), (spread, determinant))
        ]
        assert [result.bound[attack].independent, result.bound[attack].correlated] == pytest.approx(
            [v.item() for v in plain], rel=1e-3
        )


def test_residual_blocks_batchnorm_pooling_and_normalisation():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = nn.Conv2d(2, 2, 3, 1, 1), nn.BatchNorm2d(2), nn.Linear(2, 3)

        def forward(self, x):
            out = self.norm(self.conv(x)).relu_()
            out += x
            return self.head(out.mean((2, 3)))

    net = Block().eval()
    net.norm.weight.data[1] = -3
    conv, head = (
        torch.linalg.matrix_norm(matrix_of(net.conv, (2, 4, 4)), 2),
        torch.linalg.matrix_norm(net.head.weight, 2),
    )
    found = growth(Normalized(net, [0.5, 0.5], [0.5, 0.2]), weight_layers(net), torch.rand(1, 2, 4, 4))
    assert math.exp(found.log_product) == pytest.approx((5 * (1 + 3 * conv) / 4 * head).item(), rel=0.02)


@pytest.mark.parametrize("estimator", ["laplace", "sampling"])
def test_statistics_round_trip_and_leave_no_trace(estimator, trained, tmp_path):
    model, x, y = trained
    before = footprint(model.train())
    result = weight_statistics(model, x, y, eps=0.1, estimator=estimator)
    assert footprint(model) == before
    assert list(result.layers) == ["0", "5", "7"]
    assert result.layers["7"]["clean"].correlation != result.layers["7"]["adversarial"].correlation
    assert (
        result.bound["PGM"].correlated
        > result.bound["FGM"].correlated
        > result.bound["none"].correlated
        > result.bound["none"].independent
    )
    assert "penalty above" in result.bound["WRM"].not_applicable
    assert ("noise floor" in str(result)) == (estimator == "sampling")
    result.save(tmp_path / "statistics.json")
    assert WeightStatistics.load(tmp_path / "statistics.json") == result


def test_where_the_score_does_not_apply():
    x, y = blobs(6, shape=(3, 32, 32))
    for model, options in (
        (timm.create_model("test_vit", img_size=32, num_classes=3, depth=1), {}),
        (cnn(), {"layers": "7"}),
    ):
        result = weight_statistics(model, x, y, eps=0.01, steps=1, **options)
        assert result.layers
        assert all(score.not_applicable and score.correlated is None for score in result.bound.values())
    resnet = timm.create_model("test_resnet", num_classes=3)
    assert weight_statistics(resnet, x, y, eps=0.01, steps=1).bound["none"].correlated > 0


def test_inspect_writes_the_runs_page(finished_run, tmp_path, capsys):
    assert main(["inspect", str(finished_run.folder), "--out", str(tmp_path / "s.json")]) == 0
    assert "certifies nothing" in capsys.readouterr().out
    page = (tmp_path / "s.html").read_text()
    assert page.count("data:image/svg") == 6 + 3 + 1
    assert "<td>linear</td>" in page


@pytest.mark.parametrize(("count", "kept"), [(150, 150), (1000, 800)])
def test_a_wide_factor_against_the_plain_formulas(count, kept):
    rows, mean = torch.randn(2, count, 800).relu().cumsum(2).double() * (torch.arange(800) > 9), MeanProduct()
    for part in rows.split(100, 1):
        mean.add(part)
    found = mean.finish()
    assert found.shape == (2, kept, 800)
    plain = rows.mT @ rows / count
    scale = plain.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    inverse = torch.linalg.inv(plain / scale + measures.DAMPING * torch.eye(800, dtype=torch.float64))
    deviations = inverse.diagonal(dim1=1, dim2=2).sqrt()
    correlation, factor = inverse / deviations[:, None] / deviations[..., None], measures.Factor(found)
    torch.testing.assert_close(tuple(factor.implied), (correlation, correlation.logdet().sum()))
    shares = torch.linalg.eigvalsh(plain).clamp_min(0) / plain.diagonal(dim1=1, dim2=2).sum()
    expected = correlation.square().sum().item() / 1600 - 1, torch.special.entr(shares).sum().exp().item()
    assert factor.measure()[:2] == pytest.approx(expected)
    assert factor.measure().dead_units == measures.measure(plain).dead_units >= 20
