"""What ``weight_statistics`` returns."""

from dataclasses import dataclass, field

from art_s2o.statistics.bound import Score, Terms
from art_s2o.support import tables
from art_s2o.support.records import Keyed, Record


class StatisticsSetup(Keyed):
    """What was measured, and how."""

    estimator: str
    samples: int
    threat: str
    seed: int
    weights_fingerprint: str


@dataclass
class LayerStatistics:
    """One layer on one kind of data.

    The first six are the fields of :class:`art_s2o.statistics.kronecker.Norms`, and the next three those of
    :class:`art_s2o.s2o.measures.Measures`.

    Attributes:
        shape: The weight as a matrix: outputs and inputs.
        heat_map: The correlation between the weights of the first 48 inputs.
        acceptance_rate: For the sampler, the share of its points that it kept.
        noise_floor: For the sampler, the Frobenius norm that independent weights would have shown.
    """

    largest_eigenvalue: float
    smallest_eigenvalue: float
    log_determinant: float
    frobenius: float
    column: float
    row: float
    correlation: float
    effective_rank: float
    dead_units: int
    shape: list[int]
    heat_map: list[list[float]] = field(repr=False)
    acceptance_rate: float | None = None
    noise_floor: float | None = None


@dataclass(repr=False)
class WeightStatistics(Record):
    """What ``weight_statistics`` found. ``print`` gives it as tables; ``save`` and ``load`` keep it as JSON.

    Attributes:
        layers: By the layer's name, and then by ``"clean"`` or ``"adversarial"``.
        bound: The complexity score under the attack ``"none"``, ``"FGM"``, ``"PGM"`` or ``"WRM"``.
        terms: What the score is made of; None for a network that the bound does not cover.
        spectral_norms: Each layer's operator norm.
    """

    kind = "art_s2o statistics"

    layers: dict[str, dict[str, LayerStatistics]]
    bound: dict[str, Score]
    terms: Terms | None
    spectral_norms: dict[str, float]
    setup: StatisticsSetup

    def layer_rows(self) -> list[list[str]]:
        sampled = self.setup.estimator == "sampling"
        header = ["layer", "data", "weights", "correlation", "eff. rank", "dead", "max eig", "min eig", "ln det"]
        rows = [[*header, "column", "row", "Frobenius", *(["noise floor", "accepted"] if sampled else [])]]
        for name, streams in self.layers.items():
            for stream, s in streams.items():
                figures = (s.largest_eigenvalue, s.smallest_eigenvalue, s.log_determinant, s.column, s.row, s.frobenius)
                row = [name, stream, f"{s.shape[0]}x{s.shape[1]}", f"{s.correlation:.3f}", f"{s.effective_rank:.1f}"]
                extra = [f"{s.noise_floor:.4g}", f"{s.acceptance_rate:.0%}"] if sampled else []
                rows.append([*row, str(s.dead_units), *(f"{figure:.4g}" for figure in figures), *extra])
        return rows

    def bound_rows(self) -> list[list[str]]:
        rows = [["attack", "ln Phi", "ln score, independent", "ln score, correlated", ""]]
        for attack, score in self.bound.items():
            values = ["" if v is None else f"{v:.2f}" for v in (score.log_phi, score.independent, score.correlated)]
            rows.append([attack, *values, f"not applicable: {score.not_applicable}" if score.not_applicable else ""])
        return rows

    def __str__(self) -> str:
        setup = self.setup
        return (
            f"Weight correlation by the {setup.estimator} estimator, "
            f"{setup.samples:,} samples, {setup.threat}\n\n"
            f"{tables.render(self.layer_rows())}\n\n"
            f"Complexity score (its constants are unknown, so it certifies nothing)\n\n"
            f"{tables.render(self.bound_rows())}"
        )
