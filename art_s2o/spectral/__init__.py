"""Layers as operators: their top singular values, clipping these, and LOTOS's penalty between an ensemble's members."""

from art_s2o.spectral.clipping import SpectralClipping
from art_s2o.spectral.lotos import LOTOS
from art_s2o.spectral.power import PowerIteration

__all__ = ["LOTOS", "PowerIteration", "SpectralClipping"]
