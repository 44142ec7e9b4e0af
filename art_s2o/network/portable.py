"""Our wrappers. An export carries this file whole, so it imports nothing of ours."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn


class Normalized(nn.Module):
    """``net((x - mean) / std)``: normalisation inside the model, so that eps stays in the units of the raw input.

    Args:
        mean: A number, one per channel, or an array that broadcasts against the batch. It is no part of the weights.
        std: Likewise.
        per_channel: Whether a vector runs along the channels of NCHW input; else it runs along the last axis.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, mean: ArrayLike, std: ArrayLike, *, per_channel: bool = True) -> None:
        super().__init__()
        self.net = net
        device = next((tensor.device for tensor in (*net.parameters(), *net.buffers())), None)
        for name, value in (("mean", mean), ("std", std)):
            value = np.array(value) if isinstance(value, np.ndarray) else value  # torch refuses negative strides
            tensor = torch.as_tensor(value, dtype=torch.float32).detach().to(device, copy=True)
            if per_channel and tensor.ndim == 1:
                tensor = tensor.reshape(-1, 1, 1)
            self.register_buffer(name, tensor, persistent=False)
        if not (self.std > 0).all():
            raise ValueError(f"std must be above zero, not {std!r}")

    def forward(self, x: Tensor) -> object:
        return self.net(((x - self.mean) / self.std).to(x.dtype))


class Enlarged(nn.Module):
    """``net`` on images that are scaled up until their shorter side is ``side``. Eps stays in their own pixels."""

    def __init__(self, net: nn.Module, side: int) -> None:
        super().__init__()
        self.net, self.side = net, side

    def forward(self, x: Tensor) -> object:
        height, width = x.shape[2], x.shape[3]
        shorter = (height + width - abs(height - width)) // 2  # min, in a form that can be traced
        size = height * self.side // shorter, width * self.side // shorter
        return self.net(nn.functional.interpolate(x, size, mode="bilinear"))


class Ensemble(nn.Module):
    """Several networks as one classifier. Its output is the logarithm of their mean softmax, which serves as logits.

    Training gives each member its own attack and loss.

    Args:
        members: Distinct modules that take the same input and have the same classes.
    """

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members or len(set(self.members)) < len(self.members):
            raise ValueError("an ensemble needs one member or more, each a network of its own")

    def forward(self, x: Tensor) -> Tensor:
        outputs = [member(x) for member in self.members]
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor | torch.fx.Proxy):
                outputs[index] = output["logits"] if isinstance(output, dict) else output.logits
        logits = torch.stack(outputs).float().flatten(1).unflatten(1, (x.shape[0], -1))
        logits = nn.functional.pad(logits, (1 // logits.shape[2], 0))  # a single logit is set against zero
        return logits.log_softmax(2).logsumexp(0) - math.log(len(outputs))
