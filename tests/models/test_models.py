import pytest
import timm
import torch
import torchvision

from art_s2o.models import create_model


@pytest.mark.parametrize(
    ("name", "count"), [("preact_resnet18", 11_172_170), ("wrn_34_10", 46_160_474), ("wrn_28_10_silu", 36_479_194)]
)
def test_parameter_counts_here_and_in_timm(name, count):
    with torch.device("meta"):
        for model in (create_model(name, num_classes=10), timm.create_model(name, num_classes=10)):
            assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize(
    "name", ["preact_resnet18", "WRN-16-2", "small_cnn", "mlp", "test_vit", "test_resnet", "helpers:Awkward"]
)
def test_models_fit_the_data(name):
    shape = (3 if ":" in name else 1, 64, 64)
    assert create_model(name, 7, input_shape=shape)(torch.rand(2, *shape)).shape == (2, 7)


def test_timm_models_normalise_their_own_input():
    model, x = create_model("resnet10t", 4).eval(), torch.rand(2, 3, 32, 32)
    assert torch.equal(
        model(x), model.net(torchvision.transforms.Normalize(*map(model.net.pretrained_cfg.get, ("mean", "std")))(x))
    )


@pytest.mark.parametrize(
    ("name", "message"), [("resnet", "unknown model"), ("wrn_11_2", "depth"), ("helpers:nope", "cannot import")]
)
def test_bad_model_names(name, message):
    with pytest.raises(ValueError, match=message):
        create_model(name, 3)
