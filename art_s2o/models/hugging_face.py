"""An image classifier of Hugging Face's transformers, as a network that takes one tensor and returns one."""

import inspect

from torch import Tensor, nn


class HuggingFace(nn.Module):
    """It takes normalised images of any size, in colour or grey.

    Args:
        name: Its id on the hub, or its folder.
        num_classes: If this differs from its own, the head is new.
        pretrained: Load its weights, and not only its configuration.
    """

    def __init__(self, name: str, num_classes: int | None = None, pretrained: bool = False) -> None:
        from transformers import AutoConfig, AutoModelForImageClassification

        super().__init__()
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.num_classes = config.num_labels = num_classes or config.num_labels
        self.arguments = {"name": name, "num_classes": self.num_classes}
        self.has_own_head = False
        if pretrained:
            self.net, loaded = AutoModelForImageClassification.from_pretrained(
                name, config=config, ignore_mismatched_sizes=True, output_loading_info=True, trust_remote_code=False
            )
            self.has_own_head = not (loaded["missing_keys"] or loaded["mismatched_keys"])
        else:
            self.net = AutoModelForImageClassification.from_config(config, trust_remote_code=False)
        self.net.float().train()
        self.class_names = [config.id2label[output] for output in range(self.num_classes)]
        self._channels = getattr(config, "num_channels", 3)
        takes = inspect.signature(self.net.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}

    def forward(self, x: Tensor) -> Tensor:
        return self.net(pixel_values=x.expand(-1, self._channels, -1, -1), **self._options).logits
