"""From a sweep's file to its jobs, each a recipe file and the two commands that train and evaluate it."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field

from art_s2o import recipes
from art_s2o.data.sources import absolute, full_path
from art_s2o.recipes.merging import Fields
from art_s2o.support import store
from art_s2o.training.settings import Settings, refuse_unknown

MAX_JOBS = 10_000
_EVALUATE = (
    "attacks",
    "data",
    "eps",
    "norm",
    "mask",
    "samples",
    "validation",
    "weights",
    "curve",
    "batch_size",
    "seed",
)


class _Axes(Settings):
    arms: dict[str, dict[str, Any] | None] = Field(default={"": None}, min_length=1)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    seeds: list[int] = Field(default=[0], min_length=1)
    evaluate: dict[str, Any] = Field(default_factory=dict)


@dataclass
class Job:
    """One run of a sweep in the folder ``sweep``. Paths in its ``recipe`` and ``evaluation`` are absolute."""

    sweep: Path
    name: str
    recipe: Fields
    evaluation: Fields

    @property
    def run(self) -> Path:
        return self.sweep / self.name

    @property
    def recipe_file(self) -> Path:
        return self.sweep / "jobs" / f"{self.name}.yaml"

    @property
    def log(self) -> Path:
        return self.recipe_file.with_name(f"{self.name}.log")

    @property
    def report(self) -> Path:
        """It is there once the job is done, with these very settings."""
        key = hashlib.sha256(json.dumps([self.recipe, self.evaluation], sort_keys=True).encode()).hexdigest()
        return self.run / "reports" / f"sweep-{key[:12]}.json"

    def commands(self, device: str | None = None) -> list[list[str]]:
        """The arguments of ``art-s2o``."""
        flags, on = list[str](), [] if device is None else ["--device", device]
        for name, value in ({"curve": False} | dict(self.evaluation)).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{'' if value else 'no-'}{flag}")
            else:
                parts = value if name == "attacks" and isinstance(value, list) else [value]
                flags += [f"--{flag}={part if isinstance(part, str) else json.dumps(part)}" for part in parts]
        return [
            ["train", str(self.recipe_file), "--out", str(self.run), "--no-progress", *on],
            ["evaluate", str(self.run), "--out", str(self.report), *flags, *on],
        ]


def _with(fields: Fields, changes: Mapping[str, Any]) -> dict[str, Any]:
    """``model_args.width`` changes one key of a dictionary."""
    fields = dict(fields)
    for name, value in changes.items():
        outer, dot, inner = name.replace("-", "_").partition(".")
        nested = dot or (isinstance(value, dict) and outer in ("model_args", "method_args", "laplace"))
        fields[outer] = fields.get(outer, {}) | ({inner: value} if dot else value) if nested else value
    return fields


def _placed(fields: Fields, file: Path) -> dict[str, Any]:
    places = {name: full_path(fields[name]) for name in ("extra_data", "init_weights") if fields.get(name)}
    places |= {"data": absolute(str(fields["data"]))} if fields.get("data") else {}
    if "base" in fields and fields["base"] not in recipes.names():
        places["base"] = str((file.parent / str(fields["base"])).resolve())
    return dict(fields) | places


def _variants(fields: Fields, axes: _Axes) -> Iterator[tuple[str, Fields]]:
    for (arm, own), values in itertools.product(axes.arms.items(), itertools.product(*axes.grid.values())):
        point = dict(zip(axes.grid, values, strict=True))
        words = [arm, *(f"{key.rpartition('.')[2]}={'default' if v is None else v}" for key, v in point.items())]
        for seed in dict.fromkeys(axes.seeds):
            name = re.sub(r"[^\w.=,+-]+", "_", ",".join(filter(None, words)))[:150].lstrip(".-")
            yield f"{name},seed={seed}".lstrip(","), _with(_with(fields, own or {}), point | {"seed": seed})


def plan(file: Path, out: Path, **changes: object) -> list[Job]:
    """Check every job's settings, and then write its recipe. ``changes`` replace those that the jobs share."""
    fields = recipes.read_fields(file)
    axes = _Axes.parse({name: fields.pop(name) for name in _Axes.model_fields if name in fields})
    evaluation = _placed({name.replace("-", "_"): value for name, value in axes.evaluate.items()}, file)
    refuse_unknown(evaluation, _EVALUATE)
    if "seed" in fields or "seed" in changes or "seed" in axes.grid:
        raise ValueError(f"give the seeds in {file} as a list, such as seeds: [0, 1, 2]")
    if (count := math.prod(map(len, (axes.arms, axes.seeds, *axes.grid.values())))) > MAX_JOBS:
        raise ValueError(f"{file} has {count:,} jobs, and the limit is {MAX_JOBS:,}")
    jobs = [
        Job(out.resolve(), name, _placed(own, file), evaluation)
        for name, own in _variants(_with(fields, changes), axes)
    ]
    if len({job.name.casefold() for job in jobs}) < len(jobs):
        raise ValueError(f"two jobs of {file} would share a folder; list each value once, or name them as arms")
    for job in jobs:
        try:
            recipes.from_fields(job.recipe)
        except ValueError as error:
            raise ValueError(f"in the job {job.name}: {error}") from None
    store.check_free(out, "jobs/.sweep", "a sweep")
    store.write_text(out / "jobs/.sweep", "")
    for job in jobs:
        store.write_text(job.recipe_file, yaml.safe_dump(json.loads(json.dumps(job.recipe)), sort_keys=False))
    return jobs
