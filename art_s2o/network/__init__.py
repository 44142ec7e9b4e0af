"""What every part does to a network, whoever built it. Needs torch alone."""

from art_s2o.network.ensemble import Ensemble, find_ensemble, mean_logits, members_of
from art_s2o.network.fingerprints import fingerprint
from art_s2o.network.modes import autocast, device_of, frozen, frozen_statistics, supernets, training
from art_s2o.network.prepared import Prepared
from art_s2o.network.weights import load_weights
from art_s2o.network.wrappers import Forward, Normalized, as_logits, count_classes, split_normalization, unwrap

__all__ = [
    "Ensemble",
    "Forward",
    "Normalized",
    "Prepared",
    "as_logits",
    "autocast",
    "count_classes",
    "device_of",
    "find_ensemble",
    "fingerprint",
    "frozen",
    "frozen_statistics",
    "load_weights",
    "mean_logits",
    "members_of",
    "split_normalization",
    "supernets",
    "training",
    "unwrap",
]
