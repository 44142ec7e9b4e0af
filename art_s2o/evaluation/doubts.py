"""Signs that a figure is not of the model, the data or the radius that the user meant."""

import math
from collections.abc import Iterator

import numpy as np

from art_s2o.evaluation.report import Report, wilson_interval
from art_s2o.threat import ThreatModel, format_radius

_FEWEST_SAMPLES = 20


def _at_chance(report: Report) -> bool:
    """Not clearly better than guessing, or no better than always answering the commonest class."""
    labels, correct = np.asarray(report.labels), int(report.correct.sum())
    commonest = np.bincount(labels).max()
    guessing = wilson_interval(correct, len(labels))[0] <= 1 / len(report.class_names)
    return len(labels) >= _FEWEST_SAMPLES and (guessing or correct <= commonest < len(labels))


def doubts(report: Report, threat: ThreatModel) -> Iterator[str]:
    if _at_chance(report):
        yield (
            "clean accuracy is at chance. The likely causes are weights that were not loaded or not trained, a missing "
            "or double normalisation, and classes in another order than the model's"
        )
    (low, high), levels = threat.extent, threat.eps * 255
    in_levels = levels >= 1 and math.isclose(levels, round(levels), rel_tol=1e-6)
    if len(report.setup.sample_shape) == 3 and -math.inf < low < 0 and 1.5 < high - low < 20 and in_levels:
        yield (
            f"the input looks normalised, and eps is in its units: {format_radius(threat.eps)} is only about "
            f"{levels / (high - low):.2g}/255 of the pixels' range. To state eps in pixels, pass input in [0, 1] "
            "and put the normalisation in the model (art_s2o.network.Normalized)"
        )
