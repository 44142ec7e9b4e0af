"""The largest singular values of a convolution or dense layer, as the operator that it really is."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def linear_part(layer: nn.Module, x: Tensor) -> Tensor:
    """The layer without its bias, with its stride, padding, dilation and groups."""
    if isinstance(layer, nn.Linear):
        return functional.linear(x, layer.weight)
    output = type(layer).forward(layer, x)
    return output if layer.bias is None else output - layer.bias[:, None, None]  # type: ignore[index]


class PowerIteration:
    """Subspace iteration on M^T M. Each call starts from the vectors that the last one left.

    Attributes:
        vectors: The top ``k`` right singular vectors so far, each of ``input_shape``.
    """

    def __init__(self, layer: nn.Linear | nn.Conv2d, input_shape: Sequence[int], k: int = 1) -> None:
        self.layer = layer
        shape = (layer.in_features,) if isinstance(layer, nn.Linear) else tuple(input_shape)
        generator = torch.Generator().manual_seed(0)
        self.vectors = self._orthonormal(torch.randn(k, *shape, generator=generator).to(layer.weight))

    @staticmethod
    def _orthonormal(vectors: Tensor) -> Tensor:
        return torch.linalg.qr(vectors.flatten(1).T).Q.T.reshape(-1, *vectors.shape[1:])

    def __call__(self, steps: int = 1) -> Tensor:
        """The top ``k`` singular values after ``steps`` more iterations. They approach the true ones from below."""
        for _ in range(steps):
            with torch.enable_grad():
                vectors = self.vectors.detach().requires_grad_()
                image = linear_part(self.layer, vectors)
                self.vectors = self._orthonormal(torch.autograd.grad(image, vectors, image)[0])
        with torch.no_grad():
            rotation, values, _ = torch.linalg.svd(
                linear_part(self.layer, self.vectors).flatten(1), full_matrices=False
            )
            self.vectors = (rotation.T @ self.vectors.flatten(1)).reshape(-1, *self.vectors.shape[1:])
        return values
