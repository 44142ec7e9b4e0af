"""Finding the report that speaks for a run: one on its weights, its threat model and its test set."""

import warnings
from functools import cached_property

from art_s2o.data.fingerprint import fingerprint_of
from art_s2o.data.samples import Samples
from art_s2o.evaluation import Report
from art_s2o.evaluation.report import Selection
from art_s2o.runs.folder import Run
from art_s2o.runs.loading import load_model
from art_s2o.runs.splits import to_test_on
from art_s2o.runs.targets import select
from art_s2o.threat import ThreatModel


class Reports:
    """The run's reports on its ``best`` or ``last`` weights, as its code now runs them."""

    def __init__(self, run: Run, weights: str = "best") -> None:
        self._run, self.model, self.all = run, load_model(run.folder, weights), list[Report]()
        for path in sorted(run.reports.glob("*.json")):
            try:
                report = Report.load(path)
            except ValueError as error:
                warnings.warn(f"{error}; it is left aside", stacklevel=2)
            else:
                self.all += [report] if report.is_on(self.model) else []

    @cached_property
    def _test_set(self) -> Samples | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return select(*to_test_on(self._run), self._run.benchmark, [self._run]).samples
        except ValueError:
            return None

    def _is_on_test_set(self, report: Report, dataset: str | None) -> bool:
        """A report from Python, or of an earlier release, does not say. It must be on the first of the test samples."""
        if (selection := report.setup.selection) is not None:
            return selection.own or (dataset is not None and selection.benchmark == dataset)
        if self._test_set is None:
            return False
        own = fingerprint_of(self._test_set.first(report.samples), self._run.threat)
        return own == report.setup.data_fingerprint

    def best(
        self, threat: ThreatModel | None = None, dataset: str | None = None, validation: bool = False
    ) -> Report | None:
        """By a strong suite and on most samples, at ``threat`` if that is not the run's own.

        Args:
            dataset: The benchmark that the run's data stand for. Its test set counts as the run's too.
            validation: On the run's validation samples, and not on its test set.
        """
        threat = threat or self._run.threat

        def merit(report: Report) -> tuple[float, ...]:
            strong = report.standard or "fast" in report.setup.suite.split(" + ")
            return strong, not report.unreliable, report.samples, report.standard, -report.robust_accuracy

        fitting = (report for report in sorted(self.all, key=merit, reverse=True) if report.setup.is_at(threat))
        if validation:
            return next((report for report in fitting if (report.setup.selection or Selection()).validation), None)
        return next((report for report in fitting if self._is_on_test_set(report, dataset or self._run.dataset)), None)
