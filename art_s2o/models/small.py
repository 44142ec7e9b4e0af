"""Networks small enough to train adversarially on a CPU."""

from torch import Tensor, nn


class SmallCNN(nn.Module):
    """Four convolutions and one hidden dense layer: 6.4 MFLOP on a 32 x 32 image at the default width."""

    def __init__(
        self,
        num_classes: int = 10,
        in_chans: int = 3,
        width: int = 24,
        features: int = 256,
        img_size: int = 32,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.arguments = {
            "num_classes": num_classes,
            "in_chans": in_chans,
            "width": width,
            "features": features,
            "img_size": img_size,
            "batch_norm": batch_norm,
        }
        layers: list[nn.Module] = []
        for out_chans, halves in ((width, True), (2 * width, True), (2 * width, False), (4 * width, True)):
            stride = 2 if halves and img_size > 4 else 1
            img_size = -(-img_size // stride)
            layers += [
                nn.Conv2d(in_chans, out_chans, 3, stride, 1, bias=not batch_norm),
                nn.BatchNorm2d(out_chans) if batch_norm else nn.Identity(),
                nn.ReLU(True),
            ]
            in_chans = out_chans
        self.convolutions = nn.Sequential(*layers)
        self.pool = nn.Identity() if img_size == 4 else nn.AdaptiveAvgPool2d(4)
        self.hidden = nn.Sequential(
            nn.Flatten(),
            nn.Linear(16 * in_chans, features, bias=not batch_norm),
            nn.BatchNorm1d(features) if batch_norm else nn.Identity(),
            nn.ReLU(True),
        )
        self.linear = nn.Linear(features, num_classes)
        for layer in [] if batch_norm else [*self.convolutions[::3], self.hidden[1]]:
            nn.init.kaiming_normal_(layer.weight)  # type: ignore[arg-type]

    def get_classifier(self) -> nn.Module:
        return self.linear

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.hidden(self.pool(self.convolutions(x))))


class MLP(nn.Module):
    """Two hidden dense layers, for tabular data."""

    def __init__(self, in_features: int, num_classes: int = 10, features: int = 256) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.arguments = {"in_features": in_features, "num_classes": num_classes, "features": features}
        self.hidden = nn.Sequential(
            nn.Flatten(), nn.Linear(in_features, features), nn.ReLU(True), nn.Linear(features, features), nn.ReLU(True)
        )
        self.linear = nn.Linear(features, num_classes)

    def get_classifier(self) -> nn.Module:
        return self.linear

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.hidden(x))
