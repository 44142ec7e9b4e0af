"""PreActResNet-18 (He et al., 2016), with the keys of RobustBench's PreActBlockV2 form and a final BatchNorm."""

from torch import Tensor, nn


class PreActBlock(nn.Module):
    def __init__(self, in_chans: int, out_chans: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_chans)
        self.conv1 = nn.Conv2d(in_chans, out_chans, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_chans)
        self.conv2 = nn.Conv2d(out_chans, out_chans, 3, 1, 1, bias=False)
        self.shortcut = nn.Sequential(nn.Conv2d(in_chans, out_chans, 1, stride, bias=False)) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        residual = self.conv2(self.bn2(self.conv1(active)).relu_())
        return residual + (x if self.shortcut is None else self.shortcut(active))


class PreActResNet18(nn.Module):
    def __init__(self, num_classes: int = 10, in_chans: int = 3) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.arguments = {"num_classes": num_classes, "in_chans": in_chans}
        self.conv1 = nn.Conv2d(in_chans, 64, 3, 1, 1, bias=False)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(PreActBlock(before, after, after // before), PreActBlock(after, after, 1))
            for before, after in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.bn = nn.BatchNorm2d(512)
        self.linear = nn.Linear(512, num_classes)

    def get_classifier(self) -> nn.Module:
        return self.linear

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(x)))))
        return self.linear(self.bn(x).relu_().mean((2, 3)))
