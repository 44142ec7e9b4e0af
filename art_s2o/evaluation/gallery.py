"""A few broken images for the report's page, as PNG text."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor

from art_s2o.evaluation.arena import Arena

GALLERY_SIZE = 8


def _png(image: Tensor) -> str:
    pixels = (image.clamp(0, 1) * 255).round().to("cpu", torch.uint8).permute(1, 2, 0).squeeze(2)
    buffer = io.BytesIO()
    Image.fromarray(pixels.numpy()).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def pick_examples(arena: Arena, offset: int) -> list[dict[str, int | str]]:
    """Clean image, perturbation (stretched around grey) and adversarial image. Nothing for other input."""
    if arena.x.ndim != 4 or arena.x.shape[1] not in (1, 3):
        return []
    low, high = arena.threat.extent
    low, high = max(low, float(arena.x.min()) - arena.threat.eps), min(high, float(arena.x.max()) + arena.threat.eps)
    examples: list[dict[str, int | str]] = []
    for index in (arena.correct & ~arena.robust).nonzero()[:GALLERY_SIZE, 0].tolist():
        clean, adversarial = arena.x[index], arena.adversarial[index]
        change = adversarial - clean
        examples.append(
            {
                "index": offset + index,
                "label": int(arena.y[index]),
                "prediction": int(arena.predictions[index]),
                "clean": _png((clean - low) / (high - low)),
                "perturbation": _png(0.5 + change / (2 * change.abs().max().clamp_min(1e-12))),
                "adversarial": _png((adversarial - low) / (high - low)),
            }
        )
    return examples
