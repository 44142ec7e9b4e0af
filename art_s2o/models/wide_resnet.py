"""WideResNet (Zagoruyko and Komodakis, 2016), with the keys of RobustBench's WideResNet."""

from collections import OrderedDict

from torch import Tensor, nn

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


class WideBlock(nn.Module):
    def __init__(self, in_chans: int, out_chans: int, stride: int, activation: str) -> None:
        super().__init__()
        self.act = ACTIVATIONS[activation](inplace=True)
        self.bn1 = nn.BatchNorm2d(in_chans)
        self.conv1 = nn.Conv2d(in_chans, out_chans, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_chans)
        self.conv2 = nn.Conv2d(out_chans, out_chans, 3, 1, 1, bias=False)
        self.convShortcut = nn.Conv2d(in_chans, out_chans, 1, stride, bias=False) if in_chans != out_chans else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.act(self.bn1(x))
        residual = self.conv2(self.act(self.bn2(self.conv1(active))))
        return residual + (x if self.convShortcut is None else self.convShortcut(active))


class WideResNet(nn.Module):
    """``depth`` is 6n + 4. The three stages have 16, 32 and 64 times ``width`` channels."""

    def __init__(
        self, depth: int = 28, width: float = 10, activation: str = "relu", num_classes: int = 10, in_chans: int = 3
    ) -> None:
        super().__init__()
        if depth < 10 or (depth - 4) % 6 or width < 0.5 or activation not in ACTIVATIONS:
            raise ValueError(
                "a WideResNet needs a depth of 10, 16, 22, 28, ..., a width of 0.5 or more and relu or silu, "
                f"not {depth}, {width} and {activation!r}"
            )
        self.num_classes = num_classes
        self.arguments = {
            "depth": depth,
            "width": width,
            "activation": activation,
            "num_classes": num_classes,
            "in_chans": in_chans,
        }
        chans = [16, int(16 * width), int(32 * width), int(64 * width)]

        def stage(index: int) -> nn.Module:
            blocks = [WideBlock(chans[index], chans[index + 1], 2 if index else 1, activation)]
            blocks += [WideBlock(chans[index + 1], chans[index + 1], 1, activation) for _ in range((depth - 10) // 6)]
            return nn.Sequential(OrderedDict(layer=nn.Sequential(*blocks)))

        self.conv1 = nn.Conv2d(in_chans, chans[0], 3, 1, 1, bias=False)
        self.block1, self.block2, self.block3 = stage(0), stage(1), stage(2)
        self.bn1 = nn.BatchNorm2d(chans[3])
        self.act = ACTIVATIONS[activation](inplace=True)
        self.fc = nn.Linear(chans[3], num_classes)
        nn.init.zeros_(self.fc.bias)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(self.act(self.bn1(x)).mean((2, 3)))
