"""A residual network for the most robustness per FLOP. Robust features are coarse, so it halves the image at once."""

from collections.abc import Sequence

from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class LeanBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.body = nn.Sequential(*_convolution(inputs, outputs, 3, stride), nn.SiLU(), *_convolution(outputs, outputs))
        halving = [nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(inputs, outputs, 1)] if stride > 1 else []
        self.shortcut = nn.Sequential(*halving)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.body(x) + self.shortcut(x))


class LeanResNet(nn.Module):
    """Stages of ``blocks`` residual blocks. Each has half the side of the one before, and twice its channels.

    Args:
        width: The first stage's channels.
        features: Units of a dense layer on the whole last map, which learns sooner. With 0 that map is averaged.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_chans: int = 3,
        img_size: int = 32,
        width: int = 64,
        blocks: Sequence[int] = (1, 1, 1),
        features: int = 0,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.arguments = {"num_classes": num_classes, "in_chans": in_chans, "img_size": img_size, "width": width}
        self.arguments |= {"blocks": list(blocks), "features": features}  # type: ignore[dict-item]
        widths = [width << stage for stage, count in enumerate(blocks) for _ in range(count)]
        self.stem = nn.Sequential(*_convolution(in_chans, width, 4, 2), nn.SiLU())
        self.stages = nn.Sequential(*map(LeanBlock, [width, *widths], widths))
        side = min(4, -(-(img_size // 2) // 2 ** (len(blocks) - 1))) if features else 1
        self.hidden = nn.Sequential(nn.AdaptiveAvgPool2d(side), nn.Flatten())
        if features:
            self.hidden.extend(
                [nn.Linear(widths[-1] * side**2, features, bias=False), nn.BatchNorm1d(features), nn.SiLU()]
            )
        self.linear = nn.Linear(features or widths[-1], num_classes)

    def get_classifier(self) -> nn.Module:
        return self.linear

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.hidden(self.stages(self.stem(x))))
