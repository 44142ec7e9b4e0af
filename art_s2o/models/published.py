"""What the publisher of a pretrained network says of its input and its classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from timm.data import ImageNetInfo, infer_imagenet_subset

from art_s2o.models.hugging_face import HuggingFace
from art_s2o.support.imports import import_extra


class Published(NamedTuple):
    """``classes`` has each output's names, separated by commas."""

    shape: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    classes: list[str] | None


def is_hugging_face_name(name: str) -> bool:
    """An id such as ``microsoft/resnet-50``, or a folder that ``save_pretrained`` wrote."""
    return (
        "/" in name
        and ":" not in name
        and not name.startswith("timm/")
        and (Path(name, "config.json").is_file() or (name.count("/") == 1 and not Path(name).exists()))
    )


def _of_hugging_face(net: HuggingFace) -> Published:
    processor = import_extra("transformers", "transformers").AutoImageProcessor.from_pretrained(
        net.arguments["name"], trust_remote_code=False
    )
    size = dict(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size)
    height, width = (size.get(side) or size["shortest_edge"] for side in ("height", "width"))
    mean, std = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else ([0], [1])
    if (
        not processor.do_rescale
        or getattr(processor, "do_flip_channel_order", False)
        or getattr(processor, "rescale_offset", False)
    ):
        raise ValueError(f"the processor of {net.arguments['name']} does more than normalise; wrap it in a factory")
    scale = 255 * processor.rescale_factor
    return Published((3, height, width), [m / scale for m in mean], [s / scale for s in std], net.class_names)


def published(net: Any) -> Published:
    if isinstance(net, HuggingFace):
        return _of_hugging_face(net)
    config, classes = net.pretrained_cfg, net.pretrained_cfg.get("label_names")
    if not classes and (subset := infer_imagenet_subset(net)):
        info = ImageNetInfo(subset)
        classes = [f"{info.label_name_to_description(name)}, {name}" for name in info.label_names()]
    return Published(
        config["input_size"], config["mean"], config["std"], classes if isinstance(classes, list) else None
    )
