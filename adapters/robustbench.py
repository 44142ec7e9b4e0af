"""The robustbench package from PyPI, made to import and run. Needs the ``robustbench`` extra."""

import importlib
import importlib.util
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from art_s2o.support.imports import import_extra
from art_s2o.support.store import StrPath
from art_s2o.threat import NormLike, find_norm


def _is_missing(name: str) -> bool:
    return name not in sys.modules and importlib.util.find_spec(name) is None


def _supply(name: str, **members: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


def _resource_filename(module: str, resource: str) -> str:
    return str(Path(str(importlib.import_module(module).__file__)).parent / resource)


def _upstream_autoattack() -> type:
    import pyautoattack

    class AutoAttack(pyautoattack.AutoAttack):
        """pyautoattack with the signatures of the ``autoattack`` package, which is not on PyPI."""

        def __init__(self, model: nn.Module, *, log_path: str | None = None, **options: object) -> None:
            super().__init__(model, **options)

        def run_standard_evaluation(
            self, x: Tensor, y: Tensor, bs: int = 250, state_path: Path | None = None
        ) -> Tensor:
            if state_path is not None:
                raise ValueError("AutoAttack cannot resume from aa_state_path; art_s2o.evaluate resumes from state=")
            return super().run_standard_evaluation(x, y, batch_size=bs)[0]

    return AutoAttack


def import_robustbench() -> ModuleType:
    """Give the robustbench package, imported after supplying the two modules that it needs and does not bring."""
    if not _is_missing("robustbench"):
        if _is_missing("pkg_resources"):
            _supply("pkg_resources", resource_filename=_resource_filename)
        if _is_missing("autoattack"):
            _supply("autoattack", AutoAttack=_upstream_autoattack())
            sys.modules["autoattack.state"] = importlib.import_module("pyautoattack.state")
    return import_extra("robustbench", "robustbench")


def _board(norm: NormLike) -> str:
    return "corruptions" if norm == "corruptions" else find_norm(norm).name


def _zoo(dataset: str, norm: NormLike) -> dict[str, Any]:
    import_robustbench()
    from robustbench.model_zoo import model_dicts
    from robustbench.model_zoo.enums import BenchmarkDataset, ThreatModel

    try:
        return model_dicts[BenchmarkDataset(dataset)][ThreatModel(_board(norm))]
    except (KeyError, ValueError):
        raise ValueError(f"RobustBench has no zoo for {dataset} {norm}") from None


def register(folder: StrPath) -> list[str]:
    """Add every export in ``folder`` to the zoo, for ``robustbench.load_model(name, folder, ...)``.

    This runs the entries, which are Python files. Gives their names.
    """
    entries = sorted(Path(folder).glob("model_zoo/*/*/*.py"))
    if not entries:
        raise ValueError(f"{folder} holds no export: it has no model_zoo/DATASET/NORM/NAME.py")
    for path in entries:
        _zoo(path.parent.parent.name, path.parent.name)[path.stem] = runpy.run_path(str(path))["ENTRY"]
    return [path.stem for path in entries]


def load_zoo_model(name: str, model_dir: StrPath, dataset: str = "cifar10", norm: NormLike = "Linf") -> nn.Module:
    """The zoo's model ``name``, ready for ``evaluate``, from ``model_dir/DATASET/NORM/NAME.pt``.

    A missing file raises ``ValueError``, where RobustBench itself would download it.
    """
    zoo, norm = _zoo(dataset, norm), _board(norm)
    if name not in zoo:
        raise ValueError(f"the {dataset} {norm} zoo has no model {name!r}; register(folder) adds exports to it")
    path, parts = Path(model_dir, dataset, norm, f"{name}.pt"), zoo[name]["gdrive_id"]
    if parts is None:
        raise ValueError(f"{name} is a timm model that RobustBench downloads; use robustbench.load_model")
    for file in [Path(f"{path}_m{i}.pt") for i in range(len(parts))] if isinstance(parts, list) else [path]:
        if not file.is_file():
            raise ValueError(f"there is no file {file}")
    return import_robustbench().load_model(name, model_dir, dataset, norm)


def imagenet_test_set(folder: StrPath, preprocessing: str | None) -> tuple[Tensor, Tensor]:
    """The board's 5,000 images, from the ``val`` folder in ``folder``."""
    data = import_robustbench().data
    return data.load_imagenet(5000, str(folder), data.PREPROCESSINGS[preprocessing])
