"""RobustBench's Lp leaderboards, and what a report must be for its figure to stand on one."""

from dataclasses import dataclass

from torch import nn

from art_s2o.data.fingerprint import fingerprint_of
from art_s2o.data.samples import Samples
from art_s2o.data.sources import Source
from art_s2o.evaluation import Report
from art_s2o.support import store
from art_s2o.threat import ThreatModel, same_radius


@dataclass(frozen=True)
class Board:
    dataset: str
    norm: str
    eps: float
    samples: int
    num_classes: int
    shape: tuple[int, int, int]

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel(self.eps, self.norm)

    def test_set(self, imagenet: store.StrPath | None = None, preprocessing: str | None = None) -> Samples:
        """CIFAR's from torchvision, which verifies the official checksums; ImageNet's by RobustBench's own list."""
        if self.dataset != "imagenet":
            return Source(self.dataset).split("test")
        if imagenet is None:
            raise ValueError("ImageNet's folder, the one that holds val/, was not given")
        from art_s2o.adapters.robustbench import imagenet_test_set

        return Samples(*imagenet_test_set(imagenet, preprocessing))


BOARDS = (
    Board("cifar10", "Linf", 8 / 255, 10_000, 10, (3, 32, 32)),
    Board("cifar10", "L2", 0.5, 10_000, 10, (3, 32, 32)),
    Board("cifar100", "Linf", 8 / 255, 10_000, 100, (3, 32, 32)),
    Board("imagenet", "Linf", 4 / 255, 5_000, 1000, (3, 224, 224)),
)


def find_board(dataset: str, threat: ThreatModel) -> Board | None:
    key = dataset, threat.norm.name if threat.is_plain else None
    return next((b for b in BOARDS if (b.dataset, b.norm) == key and same_radius(b.eps, threat.eps)), None)


def shortfalls(
    report: Report, board: Board, model: nn.Module, imagenet: store.StrPath | None, preprocessing: str
) -> list[str]:
    """Why the report's figure cannot stand on the board; nothing if it can."""
    setup = report.setup
    checks = {
        f"the report's suite is {report.suite}, not standard": report.standard,
        "the report is on other weights": report.is_on(model),
        f"the report is for {report.threat}, not {board.threat}": not setup.threat
        and setup.norm == board.norm
        and same_radius(setup.eps, board.eps),
        "the report's input range is not [0, 1]": ThreatModel(0, bounds=setup.bounds).extent == (0, 1),
        f"the report has {report.samples:,} samples, not the board's {board.samples:,}": report.samples
        == board.samples,
    }
    return [reason for reason, passed in checks.items() if not passed] or _other_data(
        report, board, imagenet, preprocessing
    )


def _other_data(report: Report, board: Board, imagenet: store.StrPath | None, preprocessing: str | None) -> list[str]:
    """Compare the report's data with the board's test set, which is downloaded if need be."""
    try:
        official = board.test_set(imagenet, preprocessing)
    except (ValueError, ImportError, OSError) as error:
        return [f"the report's data could not be compared with the board's test set: {error}"]
    if fingerprint_of(official, board.threat) != report.setup.data_fingerprint:
        return [f"the report's data are not the {board.dataset} test set in its official order"]
    return []
