"""What the benchmarks share: where they work, what they ran on, and where results go."""

import argparse
import hashlib
import json
import platform
import shutil
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from art_s2o.recipes.settings import Recipe
from art_s2o.runs.train import train
from art_s2o.support import store, tables
from art_s2o.support.versions import package_versions

HERE = Path(__file__).parent
FLOAT32_UPDATE: dict[str, Any] = {"amp": False}  # as in the committed results that compare accuracies
MILD_S2O: dict[str, Any] = FLOAT32_UPDATE | {
    "alpha": 0.1,
    "laplace": {"guard": 0.0},
}  # for benchmarks that are not about S²O


def parser(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        options.add_argument("--data", default="cifar10", help="cifar10, or a folder with its train.npz and test.npz")
    options.add_argument(
        "--work", type=Path, default=HERE / "work", help="keeps finished parts; delete it to start anew"
    )
    options.add_argument("--results", type=Path, default=HERE / "results")
    options.add_argument("--threads", type=int, default=1)
    return options


def environment(device: torch.device | str = "cpu") -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.processor()
    )
    gpu = torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else None
    return {"cpu": cpu, "gpu": gpu, "threads": torch.get_num_threads(), "versions": package_versions()}


def publish(path: Path, rows: Sequence[Mapping[str, Any]], device: torch.device | str = "cpu") -> None:
    """Print the rows as a Markdown table, and save them with the environment."""
    store.write_text(path, json.dumps({"environment": environment(device), "rows": rows}, indent=1) + "\n")
    columns = list(dict.fromkeys(key for row in rows for key in row))
    print(
        tables.render([columns, *([str(row.get(key, "")) for key in columns] for row in rows)], "markdown"), end="\n\n"
    )


def key(recipe: Recipe, *more: object) -> str:
    """A folder name that changes with the settings, wherever the data lie."""
    text = recipe.model_dump_json(exclude={"data"}, exclude_defaults=True) + repr(more)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def rounded(figures: Mapping[str, float], digits: int = 1) -> dict[str, float]:
    return {name: round(value, digits) for name, value in figures.items()}


def spread(values: Any, digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def timed_run(recipe: Recipe, work: Path) -> tuple[Path, float]:
    """The folder of the recipe's finished run, and the CPU seconds that it took."""
    folder, clock = work / key(recipe), time.process_time()
    if not (timing := folder / "seconds.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # an unfinished run would not be timed whole
        train(recipe, folder, device="cpu", progress=False)
        store.write_text(timing, str(time.process_time() - clock))
    return folder, store.read_json(timing)
