"""What one forward pass shows of a model, as far as the shortcuts depend on it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from art_s2o import hardware
from art_s2o.network import Forward


class Survey(TorchFunctionMode):
    """Follows the frozen ``model`` on two samples of ``x``.

    Attributes:
        activation: The bytes of the largest tensor that the backward pass needs for one sample.
        grouped: It has a grouped convolution.
        fragile: It has a convolution whose weight gradient this device cannot take in channels-last.
        tokens: The length of its longest attention, or 0.
    """

    def __init__(self, model: Forward, x: Tensor) -> None:
        super().__init__()
        self._hardware = hardware.describe(x.device)
        self.grouped, self.fragile, self.tokens, sizes = False, False, 0, [1]
        x = x[:2].clone(memory_format=torch.contiguous_format).requires_grad_()
        measuring = torch.autograd.graph.saved_tensors_hooks(
            lambda saved: sizes.append(saved.requires_grad * saved.nbytes), lambda nothing: nothing
        )
        with measuring, self, torch.compiler.set_stance("force_eager"):
            model(x)
        self.activation = math.ceil(max(sizes) / len(x))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "conv2d":
            given = dict(zip(("input", "weight", "bias", "stride", "padding", "dilation", "groups"), args)) | kwargs  # noqa: B905
            self.grouped |= given.get("groups", 1) != 1
            strided = bool(np.max(given.get("stride", 1)) > 1)
            self.fragile |= self._hardware.breaks_in_channels_last(given["weight"].shape, strided)
        elif name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
            key = args[1] if len(args) > 1 else kwargs["key"]
            self.tokens = max(self.tokens, key.shape[-2 if name.startswith("scaled") else 0])
        return func(*args, **kwargs)
