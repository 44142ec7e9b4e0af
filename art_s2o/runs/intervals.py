"""Means and paired differences, with 95% intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from art_s2o.evaluation.report import wilson_interval
from art_s2o.runs.rows import Row


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def of_mean(values: Sequence[float]) -> Estimate:
    """By Student's t."""
    mean, count = statistics.fmean(values), len(values)
    half = stats.t.ppf(0.975, count - 1) * statistics.stdev(values) / math.sqrt(count) if count > 1 else math.inf
    return Estimate(mean, mean - half, mean + half)


def of_row(row: Row, figure: str) -> Estimate:
    """Over its seeds; for a single one, over the choice of samples."""
    if len(values := getattr(row, figure)) > 1:
        return of_mean(values)
    return Estimate(values[0], *(100 * end for end in wilson_interval(values[0] / 100 * row.samples, row.samples)))


def paired(row: Row, other: Row, figure: str) -> tuple[Estimate, str] | None:
    """How far ``row`` is above ``other``, and by what they are paired: their common seeds, or else their samples."""
    if row is other or not row.reports or row.differences(other):
        return None
    if len(seeds := row.reports.keys() & other.reports.keys()) > 1:
        ours, theirs = ([getattr(r.reports[seed], f"{figure}_accuracy") for seed in seeds] for r in (row, other))
        return of_mean((100 * np.subtract(ours, theirs)).tolist()), "seed"
    verdicts = "correct" if figure == "clean" else "robust"
    first, second = (np.mean([np.asarray(getattr(p, verdicts)) for p in r.reports.values()], 0) for r in (row, other))
    return of_mean((100 * (first - second)).tolist()), "sample"
