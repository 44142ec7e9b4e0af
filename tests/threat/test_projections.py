"""Every norm, stretched or not, against slow float64 versions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from art_s2o.threat import ThreatModel

ORDERS = {"Linf": math.inf, "L2": 2, "L1": 1}


def nearest(wanted, low, high, norm):
    """In the unit ball and the box, by bisection on the ball's multiplier."""
    shrunk = {
        "Linf": lambda t: wanted.clip(-1, 1),
        "L2": lambda t: wanted / (1 + t),
        "L1": lambda t: np.sign(wanted) * (abs(wanted) - t).clip(0),
    }[norm]
    below, above = 0.0, 1e4
    for _ in range(80):
        middle = (below + above) / 2
        inside = np.linalg.norm(shrunk(middle).clip(low, high), ORDERS[norm]) <= 1
        below, above = (below, middle) if inside else (middle, above)
    return shrunk(above).clip(low, high)


@pytest.mark.parametrize("norm", ORDERS)
@given(st.integers(0, 10**6), st.sampled_from([1, 3, 40, 600]), st.booleans(), st.booleans(), st.booleans())
def test_a_projection_is_feasible_idempotent_and_nearest(norm, seed, size, stretched, masked, bounded):
    random = np.random.default_rng(seed)
    x = torch.tensor(random.uniform(-0.2, 1.2, (4, size)).clip(0, 1)).float()
    eps = random.uniform(0.05, 0.9) * size ** (1 / ORDERS[norm]) / (1 if norm == "Linf" else 2)
    eps = eps * random.uniform(0.02, 1, size) * (np.arange(size) % 5 < 4) if stretched else eps
    mask = (random.random((4, size)) < 0.6) | (np.arange(size) == 0) if masked else None
    threat = ThreatModel(eps, norm, (0, 1) if bounded else (-math.inf, math.inf), mask)
    radii = np.broadcast_to(eps * (1 if mask is None else mask), x.shape)
    far = (
        x
        + torch.tensor(random.normal(size=x.shape) * (radii + 0.1 * (radii == 0)) * 10 ** random.uniform(-2, 1)).float()
    )
    ball = threat.around(x)
    found = ball.project(far)
    assert threat.allows(x, found).all()
    assert threat.allows(x, ball.sample()).all() & threat.allows(x, ball.corner()).all()
    assert torch.equal(found[radii == 0], x[radii == 0])
    for centre, point, ours, again, radius in zip(
        *(t.double().numpy() for t in (x, far, found, ball.project(found))), radii, strict=True
    ):
        free = radius > 0
        wanted, got, twice, low, high = (
            ((v - centre)[free] / radius[free]) for v in (point, ours, again, *threat.bounds)
        )
        np.testing.assert_allclose(got, nearest(wanted, low, high, norm), atol=2e-4)
        np.testing.assert_allclose(twice, got, atol=2e-4)


def test_what_is_not_allowed():
    x = torch.tensor([[50_000.0, 40, 1]])
    threat = ThreatModel([500, 1, 0], bounds=(0, math.inf))
    changes = torch.tensor([[500, -1, 0], [501, 0, 0], [0, 1.001, 0], [0, 0, 1e-4]])
    assert threat.allows(x, x + changes).tolist() == [True, False, False, False]
    union = ThreatModel({"Linf": 0.1, 1: 0.25})
    changes = torch.tensor([[0.1, 0.1, 0.1], [0.25, 0, 0], [0.15, 0.15, 0]])
    assert union.allows(torch.zeros(3, 3), changes).tolist() == [True, True, False]
    assert not ThreatModel(12, "L1").allows(torch.zeros(1, 3000), torch.full((1, 3000), 12.002 / 3000))


def test_names_tell_threats_apart():
    given = [([1, 2], None), ([2, 1], None), (2, [0, 1]), (2, [1, 0]), (2, None), ({"L1": 2, "L2": 2}, None)]
    assert len({str(ThreatModel(eps, bounds=(0, 9), mask=mask)) for eps, mask in given}) == len(given)
    assert str(ThreatModel({"L1": 12, "Linf": "8/255"})) == "Linf 8/255 or L1 12"
    assert ThreatModel([0.1, 0.1], mask=[1, 1]).is_plain


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"eps": [0.1, -0.1, 0.1]}, "zero or more"),
        ({"eps": [0.1, 0.1]}, r"eps of shape \(2,\) does not fit"),
        ({"eps": [[0.1], [0.1, 0.2]]}, "regular shape"),
        ({"eps": 0.1, "mask": [0, 0, 0]}, "all zero"),
        ({"eps": 0.1, "mask": [0, 0.5, 1]}, "only 0 and 1"),
        ({"eps": 0.1, "mask": [1, 0]}, r"mask of shape \(2,\) does not fit"),
        ({"eps": [0.1, 0, 0], "mask": [0, 1, 1]}, "nothing may change"),
        ({"eps": {"L3": 1}}, "norm must be"),
        ({"eps": {"L1": 1, 1: 2}}, "once"),
        ({"eps": {}}, "union"),
        ({"eps": 8, "mask": [1, 0, 0]}, "8/255"),
    ],
)
def test_mistakes(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ThreatModel(**arguments).check(torch.rand(5, 3))
