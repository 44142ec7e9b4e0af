import pytest
import torch
from helpers import Awkward, Wrapped, cnn, footprint

from art_s2o.models import create_model
from art_s2o.network import Prepared, frozen


@pytest.mark.parametrize("name", ["small_cnn", "preact_resnet18", "wrn_10_1_silu", "resnet10t"])
def test_folded_model_follows_the_weights(name):
    model, x = create_model(name, 5), torch.rand(4, 3, 32, 32)
    with frozen(model):
        prepared = Prepared(model, x)
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    with frozen(model):
        prepared.refresh()
        assert prepared.channels_last
        assert prepared.folds >= 3
        assert torch.allclose(prepared(x), model(x), atol=1e-4)


def test_shortcuts_are_dropped_where_they_fail():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    x = torch.rand(4, 3, 8, 8)
    for model, expected in ((Awkward(), "channels_last"), (Wrapped(cnn(), Reversed.apply), "folds")):
        before = footprint(model)
        with frozen(model):
            prepared = Prepared(model, x)
            assert not getattr(prepared, expected)
            assert torch.allclose(prepared(x), model(x), atol=1e-5)
        assert footprint(model) == before
