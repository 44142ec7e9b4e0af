"""Exporting a run, with the best report that it has, and running the board's evaluation on request."""

import math
import time
from pathlib import Path

import torch

from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.data.sources import dataset_name
from art_s2o.evaluation import CorruptionReport, Report
from art_s2o.evaluation.subject import examined
from art_s2o.export.order import Order, Written, find_format
from art_s2o.export.original import check_name
from art_s2o.export.zoo.boards import Board, find_board, shortfalls
from art_s2o.runs.evaluate import corruptions_of_run, evaluate_target
from art_s2o.runs.folder import Run
from art_s2o.runs.reports import Reports
from art_s2o.runs.targets import Target, select
from art_s2o.support import hardware
from art_s2o.threat import ThreatModel

# What the standard suite spends on a sample that withstands it.
_GRADIENTS, _FORWARDS = 1910, 5900
_PREPROCESSING = "Res256Crop224"


class RunExport:
    """A run's weights on their way to RobustBench, or into another format.

    Args:
        dataset: The data set's name, if the run's data were a folder.
        eps: In [0, 1] units, if it is not the run's. The paper's L2 radius 128/255 is not the board's 0.5.
    """

    def __init__(
        self,
        folder: Path,
        *,
        weights: str = "best",
        dataset: str | None = None,
        eps: float | str | None = None,
        imagenet: Path | None = None,
    ) -> None:
        self.run, self.weights, self.imagenet = Run.open(folder), weights, imagenet
        self._reports = Reports(self.run, weights)
        self.model = self._reports.model
        self.dataset = (dataset and (dataset_name(dataset) or dataset.lower())) or self.run.dataset or "custom"
        own = self.run.threat
        low, high = own.extent
        unit = 1.0 if (low >= 0 and high <= 1) or math.isinf(high - low) else high - low
        if eps is None and not (own.is_plain and math.isfinite(high - low)):
            self.threat = own_units = own
        else:
            self.threat = ThreatModel(own.eps / unit if eps is None else eps, self.run.recipe.norm if eps else own.norm)
            own_units = ThreatModel(self.threat.eps * unit, self.threat.norm, own.bounds)
        self.corruptions: CorruptionReport | None = None
        self.board: Board | None = find_board(self.dataset, self.threat)
        self._accepted = self._accepted_report()
        self.report = self._accepted or self._reports.best(own_units, self.dataset)

    def _accepted_report(self) -> Report | None:
        """The lowest of the run's reports that its board accepts."""
        if self.board is None:
            return None
        reports = sorted(self._reports.all, key=lambda report: report.robust_accuracy)
        return next(
            (r for r in reports if not shortfalls(r, self.board, self.model, self.imagenet, _PREPROCESSING)), None
        )

    def evaluation_seconds(self, device: str | None = None) -> float:
        """From a few timed passes and the share of samples expected to survive."""
        assert self.board is not None
        surviving = 0.5 if self.report is None else max(self.report.robust_accuracy, 0.01)
        with examined(self.model, hardware.choose_device(device)) as subject:
            count = 16 if hardware.describe(subject.device).is_host else 256
            x = torch.full((count, *self.run.data.shape), 0.5, device=subject.device)
            subject.meet(x)
            seconds = []
            for _ in range(2):
                start = time.perf_counter()
                input_gradient(subject.quick, margin, x, x.new_zeros(count, dtype=torch.long))[0].sum().item()
                seconds.append(time.perf_counter() - start)
        return min(seconds) / count * (_GRADIENTS + _FORWARDS / 2) * surviving * self.board.samples

    def evaluate(self, device: str | None = None, batch_size: int = 256) -> None:
        """Run the standard suite on the board's test set, unless the run has that report. It resumes after a kill."""
        if self._accepted is not None:
            return
        if self.board is None:
            raise ValueError(
                f"{self.dataset} at {self.threat} belongs to no board; give --dataset or --eps if it should"
            )
        if self.run.threat.extent != (0, 1):
            raise ValueError("a board's evaluation takes input in [0, 1], and this run has other bounds")
        samples = self.board.test_set(self.imagenet, _PREPROCESSING)
        name, selection = self.run.folder.resolve().name, select(samples, False, self.dataset, [self.run])
        target = Target(name, self.model, selection, self.run.data.classes, self.threat, self.run.reports, self.weights)
        self.report = evaluate_target(target, ["standard"], device=device, batch_size=batch_size)[0]

    def corrupt(self, folder: Path, device: str | None, batch_size: int) -> None:
        """Evaluate on the corrupted test set in ``folder``, and submit to that board."""
        self.corruptions = corruptions_of_run(
            self.run.folder, self.weights, folder, None, device, batch_size=batch_size
        )[0]

    def write(self, format: str, name: str, out: Path, overwrite: bool = False, **details: object) -> Written:
        run, data = self.run, self.run.data
        known = data.shape, run.threat.bounds, data.classes, self.dataset, self.threat, self.report, run.outside_data
        order = Order(
            self.model,
            check_name(name, "the name"),
            out,
            *known,
            run.unfinished,
            overwrite,
            details | {"imagenet": self.imagenet},
            self.corruptions,
            data.columns,
        )
        return find_format(format)(order)
