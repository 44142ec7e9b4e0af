"""A folder that ``timm.create_model("local-dir:FOLDER", pretrained=True)`` loads. timm's transform normalises."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from torchvision.transforms.functional import to_pil_image

from art_s2o.adapters.classifier import Model
from art_s2o.evaluation import Report
from art_s2o.export.order import Order, Written
from art_s2o.export.original import Original, check_name
from art_s2o.models.registry import TIMM_NAMES
from art_s2o.support import store
from art_s2o.support.randomness import seeded
from art_s2o.support.tables import escape_markdown
from art_s2o.threat import Bounds

_FILES = ("config.json", "model.safetensors", "README.md")


def _per_channel(values: torch.Tensor, channels: int) -> list[float]:
    if values.numel() not in (1, channels) or (values.numel() > 1 and values.shape[-3:] != (channels, 1, 1)):
        raise ValueError("timm normalises per channel, and this model's mean and std are per feature")
    return values.flatten().expand(channels).tolist()


def _card(name: str, config: dict[str, Any], report: Report | None, ours: bool, caveat: str | None) -> str:
    results = "No evaluation of these weights was given, so nothing is claimed about their robustness."
    if report is not None and report.unreliable:
        results = "The evaluation of these weights was unreliable, so nothing is claimed about their robustness."
    elif report is not None:
        results = (
            f"{report.clean_accuracy:.2%} clean and {report.robust_accuracy:.2%} robust accuracy on {report.samples:,} "
            f"samples at {report.threat}, under the art_s2o suite {escape_markdown(report.suite)}."
        ) + "".join(f"\n\nWarning: {escape_markdown(warning)}." for warning in report.warnings)
    results += f"\n\nWarning: {escape_markdown(caveat)}." if caveat else ""
    registration = "import art_s2o.models  # registers the architecture with timm\n" if ours else ""
    return f"""---
library_name: timm
pipeline_tag: image-classification
tags:
- adversarial-robustness
---
# {name}

Architecture `{config["architecture"]}`, {config["num_classes"]} classes,
input {config["pretrained_cfg"]["input_size"]}.

## Robustness

{results}

## Use

```python
{registration}import timm

model = timm.create_model("local-dir:PATH_TO_THIS_FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
```

The transform normalises and the model does not. An attack's eps refers to pixels in [0, 1], before the transform's
normalisation.
"""


def export_timm(
    model: Model,
    name: str,
    out_dir: store.StrPath,
    *,
    report: Report | store.StrPath | None = None,
    input_shape: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    model_args: dict[str, Any] | None = None,
    bounds: Bounds | None = None,
    caveat: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write ``out_dir/name`` with the weights, timm's config and a model card, and give its path.

    The arguments are those of :func:`export_robustbench`. The model must be one of timm's or of ours.
    """
    folder = Path(out_dir) / check_name(name, "the name")
    report = report if report is None or isinstance(report, Report) else Report.load(report)
    original = Original.of(model, input_shape or (report.setup.sample_shape if report else None), bounds)
    if report is not None and not report.is_on(original.model):
        raise ValueError("the report is on other weights than these")
    ours = type(original.net) in TIMM_NAMES
    origin = original.origin(None, model_args) if hasattr(original.net, "pretrained_cfg") else None
    if len(original.shape) != 3 or not (ours or origin):
        raise ValueError(
            f"timm cannot build a {type(original.net).__name__}; export it for RobustBench, with its factory"
        )
    arguments = dict(origin.arguments if origin else vars(original.net)["arguments"])
    arguments.pop("num_classes", None)
    config: dict[str, Any] = {
        "architecture": origin.name if origin else TIMM_NAMES[type(original.net)],
        "num_classes": original.num_classes,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": list(original.shape),
            "mean": _per_channel(original.mean, original.shape[0]),
            "std": _per_channel(original.std, original.shape[0]),
            "crop_pct": 1.0,
            "interpolation": "bicubic",
            "num_classes": original.num_classes,
        },
    } | ({"label_names": list(class_names)} if class_names else {})
    with store.staged(folder) as stage, seeded(0), torch.no_grad():
        if not overwrite and any((folder / file).exists() for file in _FILES):
            raise ValueError(f"{folder} holds an export already; choose another name or folder, or pass overwrite")
        store.write_json(stage / "config.json", config, indent=2)
        store.write_weights(stage / "model.safetensors", original.net.state_dict())
        store.write_text(stage / "README.md", _card(name, config, report, ours, caveat))
        if (card := folder / "README.md").exists() and card.read_bytes() != (stage / "README.md").read_bytes():
            store.keep_copy(card, stage / "README.md")  # it may have been edited
        try:
            loaded = timm.create_model(f"local-dir:{stage}", pretrained=True).eval()
        except (RuntimeError, TypeError, AssertionError, NotImplementedError) as error:
            raise ValueError(
                f"timm {timm.__version__} does not load the export back, and nothing was written; it needs a timm that "
                f"knows local-dir:, and the model_args that built the model ({' '.join(str(error).split())[:300]})"
            ) from error
        transform = create_transform(**resolve_model_data_config(loaded))
        images = [to_pil_image((image * 255).round().byte()) for image in original.probe()]
        original.prove(loaded(torch.stack([transform(image) for image in images])))
    return folder


def write(order: Order) -> Written:
    options = {
        key: getattr(order, key) for key in ("report", "input_shape", "class_names", "bounds", "caveat", "overwrite")
    }
    if order.caveat:
        warnings.warn(order.caveat, stacklevel=2)
    return Written(export_timm(order.model, order.name, order.out, **options))
