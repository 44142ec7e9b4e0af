import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from art_s2o.attacks import BIM, FGSM, MIFGSM, PGD, MarginPGD
from art_s2o.threat import ThreatModel, find_norm, format_radius, parse_radius

ATTACKS = [FGSM, BIM, MIFGSM, PGD, MarginPGD]


@st.composite
def problems(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    low = draw(st.sampled_from([torch.tensor(0.0), torch.tensor(-300.0), -torch.rand(shape, generator=generator)]))
    high = low + draw(st.sampled_from([1.0, 255.0]))
    x = low + (high - low) * (1.4 * torch.rand(5, *shape, generator=generator) - 0.2).clamp(0, 1)
    bounds = (-math.inf, math.inf) if draw(st.booleans()) else (low.numpy(), high.numpy())
    eps = draw(st.floats(0.01, 0.9)) * float((high - low).max())
    return x, ThreatModel(eps, draw(st.sampled_from(["Linf", "L2"])), bounds)


@given(problems(), st.sampled_from(ATTACKS), st.booleans())
def test_attacks_stay_in_their_ball_and_range(problem, kind, targeted):
    x, threat = problem
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 3))
    found = kind(threat.eps, norm=threat.norm, bounds=threat.bounds, steps=3, targeted=targeted)(
        model, x, torch.zeros(5)
    )
    distance = (found - x).double().flatten(1).norm(math.inf if threat.norm.name == "Linf" else 2, 1)
    assert (distance <= threat.eps + 1e-4).all()
    assert ((found >= threat.low - 1e-5) & (found <= threat.high + 1e-5)).all()
    assert threat.allows(x, found).all()


@given(problems())
def test_projection_is_idempotent(problem):
    x, threat = problem
    ball = threat.around(x)
    once = ball.project(x + 3 * threat.eps * torch.randn_like(x))
    assert torch.allclose(ball.project(once), once, atol=1e-4)


def test_l2_projection_is_the_nearest_point_of_ball_and_box():
    x, threat = torch.rand(20, 200).round(decimals=1), ThreatModel(1.0, "L2")
    delta, low, high = 0.2 * torch.randn(20, 200).double(), torch.zeros(20, 1).double(), torch.ones(20, 1).double()
    for _ in range(50):
        middle = (low + high) / 2
        inside = ((x + middle * delta).clamp(0, 1) - x).norm(dim=1, keepdim=True) <= 1
        low, high = torch.where(inside, middle, low), torch.where(inside, high, middle)
    assert torch.allclose(
        threat.around(x).project(x + delta.float()).double(), (x + low * delta).clamp(0, 1), atol=1e-4
    )


def test_spellings():
    assert [find_norm(n).name for n in (np.inf, "inf", "LINF", 2, "l2", 2.0)] == ["Linf"] * 3 + ["L2"] * 3
    assert parse_radius(" 8 / 255") == 8 / 255
    assert [format_radius(r) for r in (8 / 255, 0.031, 0.2, 0.5 / 255)] == ["8/255", "0.031", "0.2", "0.5/255"]
    for bad in (-1, "nan", "8/0", None, "eight"):
        with pytest.raises(ValueError, match="eps"):
            parse_radius(bad)
