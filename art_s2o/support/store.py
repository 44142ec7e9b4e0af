"""Files that are written whole or not at all, and read without unpickling objects."""

import argparse
import hashlib
import json
import os
import pickle
import shutil
import uuid
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import filelock
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from art_s2o.support.errors import DamagedFile

StrPath = str | os.PathLike[str]
State = dict[str, Any]
Weights = dict[str, Tensor]

_CHECKSUM = "art_s2o_sha256"
_PATHLIBS = ("pathlib", "pathlib._local")
_SECONDS_TO_WAIT = 600


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def atomic(path: StrPath, previous: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path`` only once it is whole. The old one may live on as ``previous``."""
    temporary = _beside(Path(path))
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if previous is not None and Path(path).exists():
            Path(path).replace(previous)
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise OSError(f"could not write {path}, which is left as it was: {error.__context__ or error}") from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def staged(folder: StrPath) -> Iterator[Path]:
    """Yield an empty folder whose files move into ``folder`` only if the block succeeds. Other such blocks wait."""
    folder = Path(folder).resolve()
    stage = _beside(folder)
    lock = folder.with_name(f".{folder.name}.lock")
    with filelock.FileLock(lock, timeout=_SECONDS_TO_WAIT):
        stage.mkdir()
        try:
            yield stage
            if not folder.exists():
                stage.rename(folder)
            for file in sorted(path for path in stage.rglob("*") if path.is_file()):
                target = folder / file.relative_to(stage)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, target)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            with suppress(OSError):  # filelock notices a file that is gone, and Windows does not let it go
                lock.unlink()


def check_free(folder: Path, marker: str, what: str) -> None:
    """Raise unless ``folder`` is new, empty, or ours by its file ``marker``."""
    foreign = any(not path.name.startswith(".") for path in folder.glob("*")) and not (folder / marker).is_file()
    if foreign or folder.is_file():
        raise ValueError(f"{folder} is neither empty nor {what}; use another --out")


@contextmanager
def locked(folder: Path, active: bool = True) -> Iterator[None]:
    """Hold the only right to write in ``folder``, and clear what a killed writer left. A kill releases the lock."""
    if not active:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another command is writing in {folder}; wait for it or use another folder") from None
    try:
        for leftover in folder.glob(".*.partial"):
            if leftover.is_file():
                leftover.unlink()
        yield
    finally:
        lock.release()


def keep_copy(old: Path, new: Path) -> Path:
    """Copy the file ``old`` beside its successor ``new``, under a name that no other content has."""
    content = old.read_bytes()
    copy = new.with_name(f"{new.name}.{hashlib.sha256(content).hexdigest()[:8]}.old")
    copy.write_bytes(content)
    return copy


def write_text(path: StrPath, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_json(path: StrPath, value: object, indent: int = 1) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def read_json(path: StrPath) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def plain_tensors(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU copies that share no storage."""
    return {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in weights.items()}


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(key.encode())
        digest.update(tensors[key].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_weights(path: StrPath, weights: Mapping[str, Tensor]) -> None:
    tensors = plain_tensors(weights)
    with atomic(path) as file:
        file.write(safetensors.torch.save(tensors, {_CHECKSUM: _checksum(tensors)}))


def write_state(path: StrPath, state: Mapping[str, object], previous: Path | None = None) -> None:
    with atomic(path, previous) as file:
        torch.save(state, file)


def _read_safetensors(path: StrPath) -> dict[str, Tensor]:
    with safetensors.safe_open(path, "pt") as file:  # once, since training may replace it meanwhile
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        written = (file.metadata() or {}).get(_CHECKSUM)
    if written and written != _checksum(tensors):
        raise ValueError("its checksum is wrong")
    return tensors


def _check_archive(path: StrPath) -> None:
    """torch writes a checksum for each part of a file, unless told not to, and never reads it."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.infolist()[0].CRC and archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")


def _harmless() -> list[Any]:
    """What training scripts save beside the weights: their arguments, and figures as NumPy's numbers."""
    builders = [value.__reduce__()[0] for value in (np.float64(0), np.empty(0))]
    older = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]  # type: ignore[union-attr]
    kinds = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    paths = [(PurePath, f"{module}.{system}Path") for module in _PATHLIBS for system in ("Posix", "Windows")]
    return [argparse.Namespace, np.dtype, np.ndarray, *builders, *older, *kinds, *paths]


def read_state(path: StrPath) -> Any:
    """Read a safetensors file, or a torch file that holds only tensors and plain values."""
    if not Path(path).is_file():
        raise DamagedFile(f"there is no file {path}")
    try:
        if Path(path).suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        _check_archive(path)
        with torch.serialization.safe_globals(_harmless()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DamagedFile(
            f"{path} is damaged, or holds Python objects, which are never unpickled. "
            "Save weights with torch.save(model.state_dict(), path) or as safetensors"
        ) from error
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a parser of damaged bytes fails in any way
        raise DamagedFile(f"{path} is damaged: {str(error).partition(chr(10))[0][:80]}") from error


def read_spare(path: Path) -> Any:
    """Saved work that can be done again: None if it is missing or damaged."""
    try:
        return read_state(path) if path.exists() else None
    except ValueError:
        warnings.warn(f"{path} is damaged; its work is done again", stacklevel=2)
        return None
