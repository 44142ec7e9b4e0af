"""What a search found, as a table and as ``search.json``."""

from dataclasses import dataclass
from statistics import StatisticsError, correlation
from typing import Annotated

from pydantic import Field

from art_s2o.models.robnet import CONVOLUTION, EDGES, IDENTITY
from art_s2o.pages.search import search_page
from art_s2o.search import space
from art_s2o.support import store, tables
from art_s2o.support.records import Record

TRAITS = {"density": "density", "direct_share": "share of convolutions on direct edges", "fsp_distance": "FSP distance"}
OPERATIONS = {CONVOLUTION: "convolution", IDENTITY: "identity"}
_MOST_ROWS = 100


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
class SearchResult(Record):
    """What a search found. ``print`` gives the ten best; ``save`` and ``load`` keep it as JSON.

    Attributes:
        settings: The search's recipe, by key.
        candidates: In the order drawn, and empty until the search has finished. ``ranked`` has the best first.
        base: The shipped recipe that the settings rest on.
    """

    kind = "art_s2o search"

    settings: store.State
    candidates: list[Candidate]
    base: Annotated[str | None, Field(exclude_if=lambda base: base is None)] = None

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
            "a short search on validation data. These figures only order the candidates: "
            "train the winner from scratch and evaluate it."
        )

    def __str__(self) -> str:
        return f"{self.caption}\n\n{tables.render(self.rows(10))}"

    def page(self, name: str) -> str:
        """As one HTML page."""
        traits = [(TRAITS[key], [getattr(c, key) for c in self.ranked], r) for key, r in self.correlations().items()]
        robust = [candidate.robust_accuracy or 0 for candidate in self.ranked]
        return search_page(name, self.caption, self.rows(_MOST_ROWS), robust, traits, self.edge_correlations())
