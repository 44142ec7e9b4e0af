"""Networks that only the benchmarks use."""

from torch import Tensor, nn

from art_s2o.models.wide_resnet import WideResNet


def residual(num_classes: int = 10) -> nn.Module:
    """WRN-16-1 with a strided first layer: 16 layers in 13 MFLOP."""
    model = WideResNet(16, 1, num_classes=num_classes)
    model.conv1.stride = (2, 2)
    return model


class Rounding(nn.Module):
    """Rounds its input to 32 levels, which makes every gradient zero and adds no robustness."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net((x * 31).round() / 31)
