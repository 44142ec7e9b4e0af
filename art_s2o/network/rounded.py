"""Frozen convolutions for a CPU's bfloat16 units: weights rounded once, and fewer products on small feature maps."""

from functools import cache

import torch
from torch import Tensor, nn

# Winograd's F(2x2, 3x3) (Lavin and Gray, 2016) gets 4 outputs from 16 products, not 36. Larger tiles round badly.
_INPUT = torch.tensor([[1.0, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_KERNEL = torch.tensor([[1.0, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_OUTPUT = torch.tensor([[1.0, 1, 1, 0], [0, 1, -1, -1]])
_SIDES, _CHANNELS_PER_PIXEL_OF_SIDE = (4, 8), 64  # beyond these, the transforms cost what the products save


@cache
def _transforms(side: int) -> tuple[Tensor, Tensor]:
    """Matrices from a whole map's pixels to its transformed tiles, padding included, and from their products back."""
    tiles = torch.eye(side + 2)[:, 1:-1].unfold(0, 4, 2)
    into = torch.einsum("ak,tsk->ats", _INPUT, tiles)
    back = torch.einsum("pa,tu->upat", _OUTPUT, torch.eye(side // 2)).flatten(0, 1)
    return (
        torch.einsum("ats,buv->abtusv", into, into).reshape(-1, side * side).bfloat16(),
        torch.einsum("sat,vbu->svabtu", back, back).reshape(side * side, -1).bfloat16(),
    )


class Rounded(nn.Module):
    """``layer``, but quicker under a CPU's bfloat16 autocast. Call :meth:`refresh` after its weights change."""

    def __init__(self, layer: nn.Conv2d, layout: torch.memory_format) -> None:
        super().__init__()
        self.layer, self._layout = layer, layout
        self._weights: dict[bool, Tensor] = {}
        form = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
        self._tiles = form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")

    def refresh(self) -> None:
        self._weights.clear()

    def _weight(self, tiled: bool) -> Tensor:
        if tiled not in self._weights:
            weight = self.layer.weight.detach()
            with torch.autocast("cpu", enabled=False):
                if tiled:
                    kernels = torch.kron(_KERNEL, _KERNEL) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
                    self._weights[tiled] = kernels.bfloat16().view(16, *weight.shape[:2]).mT
                else:
                    self._weights[tiled] = weight.to(torch.bfloat16, memory_format=self._layout)
        return self._weights[tiled]

    def _tiled(self, x: Tensor) -> Tensor:
        count, channels, side, _ = x.shape
        into, back = _transforms(side)
        tiles = into @ x.permute(2, 3, 0, 1).reshape(side * side, -1)
        products = tiles.view(16, -1, channels) @ self._weight(True)
        output = (back @ products.view(len(into), -1)).view(side, side, count, -1)
        if self.layer.bias is not None:
            output = output + self.layer.bias.bfloat16()
        return output.permute(2, 3, 0, 1).contiguous(memory_format=self._layout)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        rounding = x.is_cpu and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        if torch.compiler.is_compiling() or not rounding:
            return layer(x)
        side = x.shape[-1]
        wide = min(layer.in_channels, layer.out_channels) >= _CHANNELS_PER_PIXEL_OF_SIDE * side
        if self._tiles and wide and side in _SIDES and x.shape[2:] == (side, side) and len(x):
            return self._tiled(x)
        return layer._conv_forward(x, self._weight(False), layer.bias)
