"""A run's model, ready to use."""

from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from art_s2o.network import load_weights
from art_s2o.runs.folder import Run
from art_s2o.runs.splits import Seen
from art_s2o.support.errors import DamagedFile
from art_s2o.support.store import StrPath


def _seen_by(folder: Path) -> np.ndarray:
    return Seen.of(Run.open(folder)).all


def load_model(run_dir: StrPath, weights: str = "best") -> nn.Module:
    """The model of the run in the folder ``run_dir``, on the CPU and in eval mode: raw input in, logits out.

    Args:
        weights: ``"best"``, by robust validation accuracy, or ``"last"``.
    """
    run = Run.open(run_dir)
    model, path = run.build_model(), run.weights(weights)
    vars(model)["seen_samples"] = partial(_seen_by, run.folder.resolve())  # for evaluate
    try:
        return load_weights(model, path).eval()
    except DamagedFile as error:
        raise DamagedFile(error.fault, run.how_to_mend) from None
