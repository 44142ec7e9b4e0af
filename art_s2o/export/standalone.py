"""What the formats for production share: one file that takes raw input, proved in a process without art_s2o."""

import copy
import json
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from art_s2o.export.order import Order, Written
from art_s2o.network import as_logits, fingerprint
from art_s2o.network.fingerprints import noise_like
from art_s2o.support import store
from art_s2o.support.randomness import seeded

_BATCH_SIZES = (1, 5)
_CHECK = """
import sys
sys.modules.update(art_s2o=None, timm=None, transformers=None)
import numpy as np
path, probe = sys.argv[1:]
{load}
np.savez(probe, *[run(x) for x in dict(np.load(probe)).values()])
"""
Save = Callable[[nn.Module, Tensor, dict[str, str], Path], None]


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return as_logits(self.model(x.clone()))


def _description(order: Order, outputs: int) -> dict[str, str]:
    """Each value is JSON."""
    report = order.report if order.report and not order.report.unreliable else None
    figures = ("threat", "suite", "samples", "clean_accuracy", "robust_accuracy", "warnings")
    facts = {
        "class_names": order.class_names or list(map(str, range(outputs))),
        "input_shape": order.input_shape,
        "bounds": [np.where(np.isfinite(bound), bound, None).tolist() for bound in map(np.array, order.bounds)],  # type: ignore[call-overload]
        "columns": order.columns,
        "evaluation": report and {name: getattr(report, name) for name in figures},
        "caveat": order.caveat,
        "weights_fingerprint": fingerprint(order.model),
    }
    return {name: json.dumps(value) for name, value in facts.items() if value is not None}


def _prove(path: Path, load: str, inputs: list[Tensor], logits: list[Tensor]) -> None:
    np.savez(probe := path.with_name("probe.npz"), *inputs)
    done = subprocess.run([sys.executable, "-c", _CHECK.format(load=load), path, probe], capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"the export does not run, and nothing was written: {done.stderr.strip()[-300:]}")
    with np.load(probe) as arrays:
        for own, found in zip(logits, map(torch.from_numpy, arrays.values()), strict=True):
            if found.shape != own.shape or not (found - own).abs().max() <= 1e-3 * own.abs().max():
                raise ValueError("loaded back, the export's logits differ from the model's; nothing was written")
    probe.unlink()


def write_file(order: Order, suffix: str, save: Save, load: str, runtime: str) -> Written:
    """``load`` is Python that makes ``run``, from arrays to logits, of the file at ``path``."""
    path, model = order.out / f"{order.name}{suffix}", _Logits(copy.deepcopy(order.model).float()).eval()
    inputs = list(noise_like(model, order.input_shape, order.bounds, sum(_BATCH_SIZES)).split(_BATCH_SIZES))
    with store.staged(order.out) as stage, seeded(0), torch.no_grad():
        if path.exists() and not order.overwrite:
            raise ValueError(f"{path} is there already; choose another name or folder, or add --overwrite")
        logits = list(map(model, inputs))
        try:
            with warnings.catch_warnings(action="ignore"):
                save(
                    model.requires_grad_(False),
                    inputs[-1][:3],
                    _description(order, logits[0].shape[1]),
                    stage / path.name,
                )
        except RuntimeError as error:
            raise ValueError(f"torch cannot export this model: {' '.join(str(error).split())[:400]}") from error
        _prove(stage / path.name, load, inputs, logits)
    takes = f"It takes float32 batches of shape (any, {', '.join(map(str, order.input_shape))}), not normalised."
    notes = [takes, f"In {runtime}, without art_s2o, it gives the model's logits."]
    return Written(path, notes + [f"Warning: {order.caveat}."] * bool(order.caveat))
