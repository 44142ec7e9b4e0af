"""Importing what the user names, and what only an extra installs."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{module} is not available ({error}). In the art_s2o checkout run: pip install '.[{extra}]'"
        ) from error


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
