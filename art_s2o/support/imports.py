"""Importing what the user names, and what only an extra installs."""

import ast
import hashlib
import importlib
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{module} is not available ({error}). In the art_s2o checkout run: pip install '.[{extra}]'"
        ) from error


def modules_in(package: str) -> list[str]:
    """The full names of a package's modules. Adding a file there is all that a new norm or export format takes."""
    return [found.name for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")]


def import_object(reference: str) -> Any:
    """Resolve ``package.module:name``. The working directory is searched last."""
    module, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise ValueError(f"{reference!r} must have the form module:name, such as my_models:build")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        importlib.invalidate_caches()
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {reference!r}: {error}. Run from its folder or set PYTHONPATH") from error


def code_of(reference: str) -> str:
    """SHA-256 of the module in ``module:name``, without its comments and layout. Empty if it has no source."""
    import_object(reference)
    file = getattr(sys.modules[reference.partition(":")[0]], "__file__", None) or ""
    if not file.endswith(".py") or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return ""  # nobody edits those, and a run should outlast an upgrade
    return hashlib.sha256(ast.unparse(ast.parse(Path(file).read_bytes())).encode()).hexdigest()
