"""Second-order statistics of a model's weights, and the complexity score that they enter."""

from art_s2o.statistics.estimate import weight_statistics
from art_s2o.statistics.result import WeightStatistics

__all__ = ["WeightStatistics", "weight_statistics"]
