"""What a search found, as a table and as ``search.json``."""

from dataclasses import asdict, dataclass
from statistics import StatisticsError, correlation
from typing import Any

from art_s2o import store, tables
from art_s2o.models.robnet import CONVOLUTION, EDGES, IDENTITY
from art_s2o.search import space

FORMAT_VERSION = 1
TRAITS = {"density": "density", "direct_share": "share of convolutions on direct edges", "fsp_distance": "FSP distance"}
OPERATIONS = {CONVOLUTION: "convolution", IDENTITY: "identity"}
_KIND = "art_s2o search"


@dataclass
class Candidate:
    """``model`` is the architecture's text. The accuracies are on validation data, and None if it was filtered out."""

    model: str
    parameters: int
    density: float
    direct_share: float
    fsp_distance: float
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None


@dataclass
class SearchResult:
    """``candidates`` stand in the order drawn, and stay empty until the search has finished."""

    settings: dict[str, Any]
    candidates: list[Candidate]

    @property
    def ranked(self) -> list[Candidate]:
        """The fine-tuned candidates, the most robust first."""
        tuned = [candidate for candidate in self.candidates if candidate.robust_accuracy is not None]
        return sorted(tuned, key=lambda c: (c.robust_accuracy, c.clean_accuracy, -c.parameters), reverse=True)

    def _correlation(self, values: list[float]) -> float | None:
        try:
            return correlation(values, [candidate.robust_accuracy or 0.0 for candidate in self.ranked])
        except StatisticsError:  # too few candidates, or all alike
            return None

    def correlations(self) -> dict[str, float | None]:
        """Pearson's r between each trait and robust accuracy."""
        return {trait: self._correlation([getattr(c, trait) for c in self.ranked]) for trait in TRAITS}

    def edge_correlations(self) -> dict[str, float]:
        """Pearson's r between having an operation on an edge and robust accuracy, the strongest first."""
        found = {}
        for bit, operation in OPERATIONS.items():
            used = [space.usage(space.codes_of(candidate.model), bit) for candidate in self.ranked]
            for edge, (source, target) in enumerate(EDGES):
                if (value := self._correlation([shares[edge] for shares in used])) is not None:
                    found[f"{source}→{target} {operation}"] = value
        return dict(sorted(found.items(), key=lambda item: -abs(item[1])))

    def rows(self, count: int | None = None) -> list[list[str]]:
        return [["model", "parameters", "density", "direct", "FSP", "clean", "robust"]] + [
            [
                c.model,
                f"{c.parameters:,}",
                *(f"{value:.2f}" for value in (c.density, c.direct_share)),
                f"{c.fsp_distance:,.4g}",
                *(f"{value:.1%}" for value in (c.clean_accuracy, c.robust_accuracy)),
            ]
            for c in self.ranked[:count]
        ]

    @property
    def caption(self) -> str:
        return (
            f"{len(self.candidates)} candidates drawn, {len(self.ranked)} fine-tuned and ranked under "
            f"PGD-{self.settings['validation_steps']} on validation data. These figures only order the candidates: "
            "train the winner from scratch and evaluate it."
        )

    def __str__(self) -> str:
        return f"{self.caption}\n\n{tables.render(self.rows(10))}"

    def save(self, path: store.StrPath) -> None:
        store.write_record(path, _KIND, FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, path: store.StrPath) -> "SearchResult":
        record = store.read_record(path, _KIND, FORMAT_VERSION)
        return cls(record["settings"], [Candidate(**candidate) for candidate in record["candidates"]])
