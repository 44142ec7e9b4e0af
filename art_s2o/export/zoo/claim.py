"""What a submission claims on its board, as far as a report bears it out."""

from dataclasses import dataclass, field

from art_s2o.evaluation import CorruptionReport, Report
from art_s2o.evaluation.corruptions import accuracy_on, labels_fingerprint
from art_s2o.evaluation.subject import examined
from art_s2o.export.original import Original
from art_s2o.export.zoo import boards
from art_s2o.export.zoo.admission import objections
from art_s2o.network.fingerprints import agree, fingerprint, witness
from art_s2o.support.store import StrPath
from art_s2o.threat import ThreatModel, format_radius

CORRUPTIONS = "corruptions"


@dataclass
class Claim:
    """The figures stay empty until a report is ``accepted``.

    Attributes:
        threat: The board's folder.
        key: That of the figure in ``model_info``.
        lesser: A report on these weights that the board does not accept.
    """

    threat: str
    eps: str | None
    key: str
    method: str
    has_board: bool
    missing: list[str] = field(default_factory=list)
    admissible: bool = True
    accepted: Report | CorruptionReport | None = None
    lesser: Report | None = None
    clean: str = ""
    figure: str = ""
    overlap: int = 0

    def accept(self, report: Report | CorruptionReport, clean: float, figure: float) -> None:
        self.accepted, self.clean, self.figure = report, f"{100 * clean:.2f}", f"{100 * figure:.2f}"


def against_attacks(
    original: Original,
    dataset: str,
    threat: ThreatModel,
    report: Report | None,
    imagenet: StrPath | None,
    preprocessing: str,
) -> Claim:
    if not threat.is_plain:
        raise ValueError(f"no board has the threat {threat}; give the eps of one that does, or another format")
    board, model = boards.find_board(dataset, threat), original.model
    claim = Claim(
        threat.norm.name, format_radius(threat.eps), "autoattack_acc", "AutoAttack, standard version", bool(board)
    )
    own = report if report and report.setup.weights_fingerprint == fingerprint(model) else None
    if barred := "; ".join(objections(original, own)):
        claim.missing = [f"RobustBench does not admit this model, and AutoAttack would overrate it: {barred}"]
        claim.admissible = False
        return claim
    if board is None:
        known = ", ".join(f"{board.dataset} {board.threat}" for board in boards.BOARDS)
        claim.missing = [f"{dataset} at {threat} belongs to no board of RobustBench, which has {known}"]
    elif report and not (reasons := boards.shortfalls(report, board, model, imagenet, preprocessing)):
        claim.accept(report, report.clean_accuracy, report.robust_accuracy)
        claim.overlap = report.overlap
    else:
        needed = f"autoattack_acc needs the standard suite on these weights and the {board.samples:,} test images"
        claim.missing = [f"{needed}: {'; '.join(reasons) if report else 'there is no report'}"]
    claim.lesser = own if claim.missing and own and own.is_on(model) else None
    return claim


def against_corruptions(original: Original, dataset: str, report: CorruptionReport) -> Claim:
    """The files are known by their number and their labels. The clean accuracy is measured here."""
    board = next((board for board in boards.BOARDS if board.dataset == dataset != "imagenet"), None)
    if board is None:
        raise ValueError(f"the boards for corruptions are cifar10's and cifar100's, and the data set is {dataset}")
    claim, model = (
        Claim(CORRUPTIONS, None, "corruptions_acc", "mean over 15 corruptions and 5 severities", True),
        original.model,
    )
    checks = {
        "the report is on other weights": report.weights_fingerprint == fingerprint(model)
        and agree(witness(model, report.sample_shape, original.span), report.witness),
        f"the report lacks {', '.join(report.missing)}": not report.missing,
        f"the report has {report.samples:,} samples a severity, not {board.samples:,}": report.samples == board.samples,
    }
    if not (reasons := [reason for reason, passed in checks.items() if not passed]):
        try:
            test = board.test_set()
            reasons = [f"its labels are not {dataset}'s"] * (labels_fingerprint(test) != report.labels_fingerprint)
        except ValueError as error:
            reasons = [f"the clean test set is needed too: {error}"]
    if reasons:
        claim.missing = [f"corruptions_acc needs the whole corrupted test set: {'; '.join(reasons)}"]
        return claim
    with examined(model, None) as subject:
        claim.accept(
            report, accuracy_on(subject, test, ThreatModel(0, bounds=original.span), 256), report.mean_accuracy
        )
    return claim
