"""What black-box transfer measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from art_s2o.support import tables


def _rows(table: Mapping[str, Mapping[str, float | None]]) -> list[list[str]]:
    header = ["source \\ target", *next(iter(table.values()))]
    return [header] + [[n, *("-" if v is None else f"{v:.1%}" for v in row.values())] for n, row in table.items()]


@dataclass
class TransferTable:
    """Fractions, indexed ``[source][target]``. None of them is a white-box robust accuracy.

    Attributes:
        accuracy: The share of samples that the target gets right, both clean and on the source's example.
        rate: Among samples that both get right and whose example fools the source, the share that fools the target.
            None where there is no such sample.
    """

    attack: str
    clean_accuracy: dict[str, float]
    accuracy: dict[str, dict[str, float]]
    rate: dict[str, dict[str, float | None]]
    rejected: int

    @property
    def mean_rate(self) -> float | None:
        """Over the pairs of two different models."""
        rates = [r for source, row in self.rate.items() for t, r in row.items() if t != source and r is not None]
        return fmean(rates) if rates else None

    @property
    def mean_accuracy(self) -> float | None:
        """Over the pairs of two different models."""
        shares = [a for source, row in self.accuracy.items() for target, a in row.items() if target != source]
        return fmean(shares) if shares else None

    def accuracy_rows(self) -> list[list[str]]:
        return _rows({"(clean)": self.clean_accuracy, **self.accuracy})

    def rate_rows(self) -> list[list[str]]:
        return _rows(self.rate)

    def __str__(self) -> str:
        mean = "" if self.mean_rate is None else f", {self.mean_rate:.1%} on average between different models"
        parts = [
            f"Accuracy under transferred {self.attack}, which is no white-box robust accuracy",
            tables.render(self.accuracy_rows()),
            f"Transfer rate{mean}",
            tables.render(self.rate_rows()),
        ]
        if self.rejected:
            parts.append(f"{self.rejected} examples were over budget or out of range, and count as failures.")
        return "\n\n".join(parts)
