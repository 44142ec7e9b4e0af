"""Callbacks that write each epoch's record somewhere. Of several processes, only the first writes."""

import json
from collections.abc import Mapping
from pathlib import Path

from art_s2o.support.group import WORLD, Group
from art_s2o.support.imports import import_extra
from art_s2o.support.store import StrPath


class JsonLines:
    """A callback of ``fit`` that appends each epoch's record to the file ``path``, as one line of JSON."""

    def __init__(self, path: StrPath, group: Group = WORLD) -> None:
        self.path, self._group = Path(path), group
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def __call__(self, record: Mapping[str, object]) -> None:
        if self._group.rank == 0:
            with self.path.open("a") as file:
                file.write(json.dumps(record) + "\n")


class TensorBoard:
    """A callback of ``fit`` that logs each float of the record in ``folder``. Needs the ``tensorboard`` extra."""

    def __init__(self, folder: StrPath, group: Group = WORLD) -> None:
        self._writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self.folder, self._group = str(folder), group

    def __call__(self, record: Mapping[str, object]) -> None:
        if self._group.rank == 0:
            with self._writer(self.folder) as writer:
                for name, value in record.items():
                    if isinstance(value, float):
                        writer.add_scalar(name, value, record["epoch"])
