"""The PAC-Bayes bound's terms, in natural logs. Its constants are unknown: it is a complexity score, no certificate.

docs/s2o.md gives the formulas, which are our formulation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from art_s2o.statistics.kronecker import Norms
from art_s2o.statistics.lipschitz import NotApplicable

ATTACKS = ("none", "FGM", "PGM", "WRM")
DELTA = 0.05


@dataclass
class Score:
    """ln Phi and the log of the score without and with correlation; or why there are none."""

    log_phi: float | None = None
    independent: float | None = None
    correlated: float | None = None
    not_applicable: str | None = None


@dataclass
class Terms:
    """What the score is made of. Lengths are in L2.

    Attributes:
        log_product: ln P.
        log_partial_sums: ln Q.
        stable_ranks: F, the sum over layers of |W|_F^2 / |W|_2^2.
        log_gradient_floor: ln kappa, of the smallest input gradient of the loss.
        input_norm: B.
        spread: The sum over layers of L' + L''.
        independent_spread: The same for R = I.
        log_determinant: The sum over layers of the lower bound on ln det R.
    """

    log_product: float
    log_partial_sums: float
    stable_ranks: float
    log_gradient_floor: float
    input_norm: float
    radius: float
    samples: int
    spread: float
    independent_spread: float
    log_determinant: float


def spread(streams: Sequence[Norms]) -> float:
    return math.sqrt(max(norms.column for norms in streams)) + math.sqrt(max(norms.row for norms in streams))


def log_determinant_floor(streams: Sequence[Norms], size: int) -> float:
    """The least that ln det R can be for any mixture of the streams' correlation matrices."""
    high, low = max(norms.largest_eigenvalue for norms in streams), min(norms.smallest_eigenvalue for norms in streams)
    if high - low < 1e-12:
        return 0.0
    at_low = size * (high - 1) / (high - low)
    return at_low * math.log(low) + (size - at_low) * math.log(high)


def _log_amplification(attack: str, terms: Terms, steps: int, step_share: float, penalty: float) -> float:
    """ln of the factor by which the attack lets a change of the weights grow, less one."""
    reach = terms.log_product + terms.log_partial_sums
    if attack == "WRM":
        if math.log(penalty) <= reach:
            raise NotApplicable(f"it needs a penalty above PQ = exp({reach:.1f}), and wrm_penalty is {penalty:g}")
        return reach - math.log(penalty - math.exp(reach))
    if attack == "none" or terms.radius == 0:
        return -math.inf
    if terms.log_gradient_floor == -math.inf:
        raise NotApplicable("the loss's input gradient is zero at some sample")
    one_step = math.log(terms.radius) - terms.log_gradient_floor + reach
    if attack == "FGM":
        return one_step
    one_step += math.log(step_share)
    return one_step + float(np.logaddexp.reduce(np.arange(steps) * (math.log(2) + one_step)))


def score(attack: str, terms: Terms, *, steps: int, step_share: float, penalty: float, margin: float) -> Score:
    try:
        amplification = float(np.logaddexp(0, _log_amplification(attack, terms, steps, step_share, penalty)))
    except NotApplicable as reason:
        return Score(not_applicable=str(reason))
    log_phi = 2 * (terms.log_product + amplification) + math.log(terms.stable_ranks)
    log_psi = log_phi + 2 * math.log(terms.input_norm + (0 if attack == "none" else terms.radius))

    def total(spread: float, log_determinant: float) -> float:
        rest = math.log(math.log(terms.samples / DELTA) - log_determinant)
        return float(np.logaddexp(log_psi + 2 * math.log(spread), rest) - math.log(margin**2 * terms.samples)) / 2

    return Score(log_phi, total(terms.independent_spread, 0), total(terms.spread, terms.log_determinant))
