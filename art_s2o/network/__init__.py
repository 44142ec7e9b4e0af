"""What every part does to a network, whoever built it. Needs torch alone."""

from art_s2o.network.modes import autocast, device_of, frozen, frozen_statistics, training
from art_s2o.network.prepared import Prepared
from art_s2o.network.weights import fingerprint, load_weights
from art_s2o.network.wrappers import Forward, Normalized, as_logits, count_classes, split_normalization, unwrap

__all__ = [
    "Forward",
    "Normalized",
    "Prepared",
    "as_logits",
    "autocast",
    "count_classes",
    "device_of",
    "fingerprint",
    "frozen",
    "frozen_statistics",
    "load_weights",
    "split_normalization",
    "training",
    "unwrap",
]
