"""What is kept between commands: downloads, and the identities of image files."""

import os
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from art_s2o.data import identity
from art_s2o.support import store

_SECOND, _TICK = 10**9, 2 * 10**7


def download_folder() -> Path:
    return Path(os.environ.get("ART_S2O_DATA", "~/.cache/art_s2o")).expanduser()


def _stamp(path: Path) -> int | None:
    """A number that any write changes, also one that restores the size and the date.

    A file changed within the present tick of its clock has none: it could change again unnoticed.
    """
    try:
        status = path.stat()
    except OSError:  # reading it will say why
        return None
    latest = max(status.st_mtime_ns, status.st_ctime_ns)
    if 0 <= time.time_ns() - latest < (_TICK if latest % _SECOND else 2 * _SECOND):
        return None
    facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return identity.of_bytes(os.fsencode(f"{path}{facts}"))


class KnownFiles:
    """The ``identities`` of files under ``root`` as far as they are cached, and the rows that are ``missing``."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self._file = download_folder() / "identities" / f"{identity.of_bytes(os.fsencode(root)) % 2**64:016x}.npz"
        self._stamps, table = list(map(_stamp, paths)), dict[int, list[int]]()
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self._file) as arrays:
            table = dict(zip(arrays["stamps"].tolist(), arrays["identities"].tolist(), strict=True))
        found = [None if stamp is None else table.get(stamp) for stamp in self._stamps]
        self.identities = np.array([pair or [0, 0] for pair in found], np.int64)
        self.missing = [row for row, pair in enumerate(found) if pair is None]

    def save(self) -> None:
        """A cache that cannot be written only costs time."""
        rows = [row for row, stamp in enumerate(self._stamps) if stamp is not None]
        with suppress(OSError), store.atomic(self._file) as file:
            np.savez(file, stamps=np.array([self._stamps[row] for row in rows]), identities=self.identities[rows])
