"""Files that are written whole or not at all, and read without unpickling objects."""

import json
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import safetensors
import safetensors.torch
import torch
from torch import Tensor

StrPath = str | os.PathLike[str]


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def atomic(path: StrPath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path`` only once it is complete and on the disk."""
    temporary = _beside(Path(path))
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise OSError(f"could not write {path}, which is left as it was: {error.__context__ or error}") from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def staged(folder: StrPath) -> Iterator[Path]:
    """Yield an empty folder whose files move into ``folder`` only if the block succeeds."""
    folder = Path(folder).resolve()
    stage = _beside(folder)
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


def write_text(path: StrPath, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_record(path: StrPath, kind: str, version: int, record: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": kind, "format_version": version, **record}, indent=1) + "\n")


def read_json(path: StrPath) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_record(path: StrPath, kind: str, version: int) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record, dict) or record.pop("format", None) != kind:
        raise ValueError(f"{path} is not an {kind} file")
    if (found := record.pop("format_version", None)) != version:
        raise ValueError(f"{path} has format version {found}, and this art_s2o reads {version}; upgrade art_s2o")
    return record


def plain_tensors(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU copies that share no storage."""
    return {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in weights.items()}


def write_weights(path: StrPath, weights: Mapping[str, Tensor]) -> None:
    with atomic(path) as file:
        file.write(safetensors.torch.save(plain_tensors(weights)))


def write_state(path: StrPath, state: Mapping[str, Any]) -> None:
    with atomic(path) as file:
        torch.save(state, file)


def read_state(path: StrPath) -> Any:
    """Read a safetensors file, or a torch file that holds only tensors and plain values."""
    if not Path(path).is_file():
        raise ValueError(f"there is no file {path}")
    try:
        if Path(path).suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError, OSError) as error:
        raise ValueError(
            f"{path} is damaged, or holds Python objects, which are never unpickled. "
            "Save weights with torch.save(model.state_dict(), path) or as safetensors"
        ) from error
