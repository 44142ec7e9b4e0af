"""What one forward pass shows of a model, as far as the shortcuts depend on it."""

import math

import numpy as np
import torch
from torch import Tensor

from art_s2o.network import Call, Forward, Intercept, logits_of
from art_s2o.support import hardware


class Survey(Intercept):
    """Follows the frozen ``model`` on two samples of ``x``.

    Attributes:
        activation: The bytes of the largest tensor that the backward pass needs for one sample.
        grouped: It has a grouped convolution.
        fragile: It has a convolution whose weight gradient this device cannot take in channels-last.
        tokens: The length of its longest attention, or 0.
    """

    def __init__(self, model: Forward, x: Tensor) -> None:
        self._hardware = hardware.describe(x.device)
        self.grouped, self.fragile, self.tokens, sizes = False, False, 0, [1]
        x = x[:2].clone(memory_format=torch.contiguous_format).requires_grad_()
        measuring = torch.autograd.graph.saved_tensors_hooks(
            lambda saved: sizes.append(saved.requires_grad * saved.nbytes), lambda nothing: nothing
        )
        with measuring, self, torch.compiler.set_stance("force_eager"):
            logits_of(model, x)
        self.activation = math.ceil(max(sizes) / len(x))

    def handle(self, call: Call) -> object:
        if call.name == "conv2d":
            self.grouped |= call.argument(6, "groups", 1) != 1
            strided = bool(np.max(call.argument(3, "stride", 1)) > 1)
            self.fragile |= self._hardware.breaks_in_channels_last(call.argument(1, "weight").shape, strided)
        elif call.name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
            self.tokens = max(self.tokens, call.argument(1, "key").shape[-2 if call.name.startswith("scaled") else 0])
        return call.run()
