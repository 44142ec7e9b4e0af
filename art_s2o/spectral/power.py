"""The largest singular values of a convolution or dense layer, as the operator that it really is."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from art_s2o.network import frozen, members_of
from art_s2o.network.layers import layer_inputs
from art_s2o.support import hardware

_FIRST_STEPS = 100
_ALIGNING_STEPS = 12


def linear_part(layer: nn.Module, x: Tensor) -> Tensor:
    """The layer without its bias, with its stride, padding, dilation and groups."""
    if isinstance(layer, nn.Linear):
        return functional.linear(x, layer.weight.to(x.dtype))
    if type(layer) is nn.Conv2d:
        return layer._conv_forward(x, layer.weight.to(x.dtype), None)
    output = type(layer).forward(layer, x)
    return output if layer.bias is None else output - layer.bias[:, None, None]  # type: ignore[index]


class PowerIteration:
    """The top singular values of a layer as the operator M that it is, by subspace iteration on M^T M.

    Each call starts from the vectors that the last one left, so it keeps up with weights that change slowly.

    Args:
        input_shape: The shape of one sample as a convolution gets it. A dense layer ignores it.
        k: How many values.

    Attributes:
        vectors: The top ``k`` right singular vectors so far, each of ``input_shape``; fewer in a smaller layer.
    """

    def __init__(self, layer: nn.Linear | nn.Conv2d, input_shape: Sequence[int], k: int = 1) -> None:
        self.layer = layer
        shape = (layer.in_features,) if isinstance(layer, nn.Linear) else tuple(input_shape)
        vectors = torch.randn(k, *shape, generator=torch.Generator().manual_seed(0))
        vectors = vectors.to(layer.weight.device, torch.promote_types(layer.weight.dtype, torch.float32))
        with torch.no_grad():
            self.vectors = self._orthonormal(vectors[: linear_part(layer, vectors[:1]).numel()])

    @staticmethod
    def _orthonormal(vectors: Tensor) -> Tensor:
        return torch.linalg.qr(vectors.flatten(1).T).Q.T.reshape(-1, *vectors.shape[1:])

    def stir(self) -> None:
        """Mix in noise, so that a direction which has overtaken the vectors held is soon found."""
        noise = self.vectors.new_empty(self.vectors.shape).normal_()
        self.vectors = self._orthonormal(self.vectors + noise / noise[0].numel() ** 0.5)

    def advance(self, steps: int = 1) -> None:
        for _ in range(steps):
            with torch.enable_grad():
                vectors = self.vectors.detach().requires_grad_()
                image = linear_part(self.layer, vectors)
                self.vectors = self._orthonormal(torch.autograd.grad(image, vectors, image)[0])

    @torch.no_grad()
    def align(self) -> None:
        """Turn the vectors, within their span, towards single singular vectors, without waiting for the device.

        ``eigh`` would wait, to read its error code. Subspace iteration on the small Gram matrix comes close.
        """
        if hardware.describe(self.vectors.device).is_host:
            self(0)
            return
        images = linear_part(self.layer, self.vectors).flatten(1)
        gram = images @ images.T
        power = torch.linalg.matrix_power(gram / gram.trace().clamp_min(1e-30), 3)
        turn = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        for _ in range(_ALIGNING_STEPS):
            turn = torch.linalg.qr(power @ turn).Q
        self.vectors = (turn.T @ self.vectors.flatten(1)).reshape(self.vectors.shape)

    def __call__(self, steps: int = 1) -> Tensor:
        """The top ``k`` singular values after ``steps`` more iterations. They approach the true ones from below."""
        self.advance(steps)
        with torch.no_grad():
            images = linear_part(self.layer, self.vectors).flatten(1)
            squares, rotation = torch.linalg.eigh((images @ images.T).nan_to_num())
            self.vectors = (rotation.flip(1).T @ self.vectors.flatten(1)).reshape(self.vectors.shape)
        return squares.flip(0).clamp_min(0).sqrt()


class Tracker:
    """A warm-started :class:`PowerIteration` for each weight layer of each member, in the order of the forward pass."""

    def __init__(self, model: nn.Module, example: Tensor, k: int) -> None:
        if k < 1:
            raise ValueError(f"k must be 1 or more, not {k}")
        self.members: list[list[PowerIteration]] = []
        for member in members_of(model):
            with frozen(member):
                layers = layer_inputs(member, example).values()
            if not layers:
                raise ValueError("the model has no Linear or Conv2d layer")
            self.members.append([PowerIteration(layer, shape, k) for layer, shape in layers])
        self.iterations = [iteration for member in self.members for iteration in member]

    def warm_up(self) -> None:
        for iteration in self.iterations:
            iteration(_FIRST_STEPS)

    def state_dict(self) -> dict[str, Tensor]:
        return {str(number): iteration.vectors for number, iteration in enumerate(self.iterations)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for number, iteration in enumerate(self.iterations):
            iteration.vectors = state[str(number)].to(iteration.vectors)
