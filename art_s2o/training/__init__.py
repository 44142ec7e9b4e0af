"""The one training loop. A method is an objective; S²O, AWP and weight averaging combine with each."""

from art_s2o.training.loop import Callback, Loop
from art_s2o.training.objectives import AVMixup, Batch, Objective

__all__ = ["AVMixup", "Batch", "Callback", "Loop", "Objective"]
