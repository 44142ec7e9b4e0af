"""Callbacks that write each epoch's record somewhere."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from art_s2o import distributed
from art_s2o.imports import import_extra
from art_s2o.store import StrPath


class JsonLines:
    """Append one line of JSON per epoch to ``path``."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def __call__(self, record: Mapping[str, Any]) -> None:
        if distributed.rank() == 0:
            with self.path.open("a") as file:
                file.write(json.dumps(record) + "\n")


class TensorBoard:
    """Write each number of the record as a scalar. Needs the ``tensorboard`` extra."""

    def __init__(self, folder: StrPath) -> None:
        self._writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self.folder = str(folder)

    def __call__(self, record: Mapping[str, Any]) -> None:
        if distributed.rank() == 0:
            with self._writer(self.folder) as writer:
                for name, value in record.items():
                    if isinstance(value, float):
                        writer.add_scalar(name, value, record["epoch"])
