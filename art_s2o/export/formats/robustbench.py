"""Everything that RobustBench's model zoo asks of a submission."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from art_s2o.adapters.classifier import Model
from art_s2o.data.sources import dataset_name
from art_s2o.evaluation import CorruptionReport, Report
from art_s2o.export.order import Order, Written
from art_s2o.export.original import Original, check_name, origin_of
from art_s2o.export.zoo.boards import BOARDS
from art_s2o.export.zoo.claim import Claim, against_attacks, against_corruptions
from art_s2o.export.zoo.earlier import Earlier
from art_s2o.export.zoo.entry import entry_source, load_entry, zoo_weights
from art_s2o.export.zoo.issue import issue_text
from art_s2o.models import Origin
from art_s2o.models.preact_resnet import PreActResNet18
from art_s2o.models.wide_resnet import WideResNet
from art_s2o.network import Enlarged, Ensemble
from art_s2o.support import store
from art_s2o.support.randomness import seeded
from art_s2o.threat import Bounds, Eps, NormLike, ThreatModel

_NO_BOARD = "Belongs to no RobustBench board."
_OVERLAP = "Its training data contain {} of the test images."
_GENERATED = "It uses additional synthetic images in training."
_PREPROCESSING_SIDES = {"Res256Crop224": 224, "BicubicRes256Crop224": 224, "Res224": 224, "Crop288": 288}


@dataclass
class Submission:
    """The files of an export, its ``model_info`` record, and what still keeps it from being submitted.

    Attributes:
        edited: Copies of the earlier export's files that had been edited by hand.
    """

    folder: Path
    weights: Path
    entry: Path
    model_info: Path
    issue: Path
    checksums: Path
    info: dict[str, Any]
    missing: list[str]
    admissible: bool = True
    edited: list[Path] = field(default_factory=list)


def _architecture(net: nn.Module, origin: Origin | None) -> tuple[str, str | None]:
    """The leaderboard's name for the architecture, and the zoo's own class that loads these weights, if one does."""
    if origin is not None:
        return origin.name.rpartition(":")[2], None
    if isinstance(net, Ensemble):
        return f"Ensemble of {len(net.members)}", None
    if isinstance(net, Enlarged):
        return _architecture(net.net, origin_of(net.net, (3, net.side, net.side)))[0], None
    arguments = vars(net)["arguments"]
    classes, colour = f"num_classes={arguments['num_classes']}", arguments.get("in_chans") == 3
    if isinstance(net, PreActResNet18):
        return (
            "PreActResNet-18",
            f"PreActResNet(PreActBlockV2, [2, 2, 2, 2], {classes}, bn_before_fc=True)" if colour else None,
        )
    if isinstance(net, WideResNet):
        depth, width = arguments["depth"], arguments["width"]
        known = colour and arguments["activation"] == "relu" and isinstance(width, int)
        return (
            f"WideResNet-{depth}-{width}",
            f"WideResNet(depth={depth}, {classes}, widen_factor={width})" if known else None,
        )
    return arguments.get("name", type(net).__name__), None


def export_robustbench(
    model: Model,
    name: str,
    out_dir: store.StrPath,
    *,
    dataset: str,
    norm: NormLike = "Linf",
    eps: Eps | None = None,
    report: Report | CorruptionReport | store.StrPath | None = None,
    title: str = "",
    link: str = "",
    authors: str = "",
    venue: str = "",
    additional_data: bool | None = None,
    generated_data: bool = False,
    footnote: str = "",
    checkpoint_url: str = "",
    code_url: str = "",
    factory: str | Callable[..., nn.Module] | None = None,
    model_args: dict[str, Any] | None = None,
    input_shape: Sequence[int] | None = None,
    bounds: Bounds | None = None,
    preprocessing: str = "Res256Crop224",
    imagenet: store.StrPath | None = None,
    caveat: str | None = None,
    overwrite: bool = False,
) -> Submission:
    """Write a submission into ``out_dir``, which ``robustbench.load_model`` takes as its ``model_dir``.

    Args:
        model: A module, also compiled, distributed or averaged, or an ART ``PyTorchClassifier``.
        name: The model's id: first author, year and first word of the title.
        eps: In [0, 1] units, like the export's input.
        report: A report or its JSON file. Only a ``standard`` one on these weights, the board's test set and the
            board's eps fills in the accuracies, and only for a model that RobustBench admits. With a report of
            ``evaluate_corruptions``, and no eps, the entry is for the board of common corruptions.
        additional_data: Real data beyond the training set were used. This and the texts, such as ``title``, stay as
            an earlier export of the same name has them if they are not given.
        generated_data: Say in the footnote that generated data were used.
        caveat: Something else that keeps it from being submitted.
        factory: For your own architecture, ``module:name`` of the function or class that builds it.
        model_args: Arguments of the factory, or further ones for timm.
        input_shape: The shape of one sample, for a data set that has no board.
        bounds: The model's own input range, if it is not [0, 1].
        preprocessing: For ImageNet, RobustBench's name for the resize and crop.
        imagenet: For ImageNet, the folder that holds ``val/``, to check the report's data against.
        overwrite: Replace an export of other weights under the same name.
    """
    name, dataset = check_name(name, "the name"), check_name(dataset, "the dataset")
    dataset = dataset_name(dataset) or dataset.lower()
    if preprocessing not in _PREPROCESSING_SIDES:
        raise ValueError(f"preprocessing is one of {', '.join(_PREPROCESSING_SIDES)}, not {preprocessing!r}")
    if not (report is None or isinstance(report, Report | CorruptionReport)):
        report = (CorruptionReport if eps is None else Report).load(report)
    known = next((b for b in BOARDS if b.dataset == dataset), None)
    if known is not None:
        wanted = (3, *[_PREPROCESSING_SIDES[preprocessing]] * 2) if dataset == "imagenet" else known.shape
        input_shape = input_shape or wanted
    original = Original.of(
        model, input_shape or (report.setup.sample_shape if isinstance(report, Report) else None), bounds
    )
    if known is not None and (original.num_classes, original.shape) != (known.num_classes, wanted):
        raise ValueError(
            f"{dataset} has {known.num_classes} classes and samples of shape {wanted}, "
            f"but the model has {original.num_classes} outputs and takes {original.shape}"
        )
    origin = original.origin(factory, model_args)
    if isinstance(report, CorruptionReport):
        claim = against_corruptions(original, dataset, report)
    elif eps is None:
        raise ValueError("give the board's eps, or the report of evaluate_corruptions")
    else:
        claim = against_attacks(original, dataset, ThreatModel(eps, norm), report, imagenet, preprocessing)
    missing = claim.missing + ([caveat] if caveat else [])
    architecture, zoo_class = _architecture(original.net, origin)
    given = {"title": title, "link": link, "authors": authors, "venue": venue, "footnote": footnote}
    given |= {"checkpoint_url": checkpoint_url, "code_url": code_url}

    out, place = Path(out_dir), Path(dataset, claim.threat)
    files = {
        "weights": place / f"{name}.pt",
        "entry": "model_zoo" / place / f"{name}.py",
        "model_info": "model_info" / place / f"{name}.json",
        "issue": "submission" / place / f"{name}.md",
        "checksums": "submission" / place / f"{name}.sha256",
    }
    weights, report_file = zoo_weights(original, origin, dataset), "submission" / place / f"{name}.report.json"
    with store.staged(out) as stage, seeded(0):
        earlier = Earlier(out, files, weights, overwrite)
        kept = earlier.details()
        details = {key: value or kept.get(key, "") for key, value in given.items()}
        if blank := [key for key, value in details.items() if not value and key != "footnote"]:
            missing.append(f"not given: {', '.join(blank)}")
        details["footnote"] = _footnote(details["footnote"], claim, generated_data and not footnote)
        extra = earlier.info.get("additional_data") if additional_data is None else additional_data
        info = _record(details, bool(extra), dataset, architecture, claim)
        info |= earlier.added(info)
        earlier.check_figure(claim.key, claim.figure)
        store.write_state(stage / files["weights"], weights)
        store.write_text(stage / files["entry"], entry := entry_source(original, origin, name, dataset, preprocessing))
        _prove(original, stage / files["entry"], stage / files["weights"], dataset)
        store.write_text(stage / files["entry"], earlier.with_drive_id(entry))
        store.write_json(stage / files["model_info"], info, indent=2)
        issue = issue_text(name, info, claim, zoo_class, details, missing, earlier.licence())
        store.write_text(stage / files["issue"], issue)
        if claim.accepted is not None:
            claim.accepted.save(stage / report_file)
        else:
            (out / report_file).unlink(missing_ok=True)
        written = sorted(path.relative_to(stage) for path in stage.rglob("*") if path.is_file())
        sums = [f"{hashlib.sha256((stage / path).read_bytes()).hexdigest()}  {path.as_posix()}\n" for path in written]
        store.write_text(stage / files["checksums"], "".join(sums))
        edited = earlier.keep_edited(stage)
    paths = {key: out / path for key, path in files.items()}
    return Submission(out, **paths, info=info, missing=missing, admissible=claim.admissible, edited=edited)


def write(order: Order) -> Written:
    outside, details = order.outside_data, dict(order.details)
    if details.get("additional_data") is None and (
        "real" in outside or ("pretrained" in outside and order.dataset != "imagenet")
    ):
        details["additional_data"] = True
    details |= {key: getattr(order, key) for key in ("dataset", "input_shape", "bounds", "caveat", "overwrite")}
    if not order.threat.is_plain and not order.corruptions:
        raise ValueError(
            f"no board has the threat {order.threat}; give the --eps of one that does, or another --format"
        )
    details |= {"norm": order.threat.norm, "eps": order.threat.eps, "generated_data": "generated" in outside}
    details["report"] = order.corruptions or order.report
    done = export_robustbench(order.model, order.name, order.out, **details)
    notes = [f"Loaded back, it gives the model's logits.\nIssue text: {done.issue}"]
    notes += [f"What you filled in is kept. For any other edits, see {path}" for path in done.edited]
    notes += [f"Missing: {item}." for item in done.missing]
    return Written(done.weights, notes, done.admissible and done.info.get("autoattack_acc") == "")


def _footnote(text: str, claim: Claim, generated_data: bool) -> str:
    text = re.sub(_OVERLAP.format("[0-9]+"), "", text.removeprefix(_NO_BOARD)).strip()
    declared = _GENERATED if generated_data and not re.search("synthetic|generated", text) else ""
    return " ".join(
        filter(
            None,
            [_NO_BOARD * (not claim.has_board), text, declared, _OVERLAP.format(claim.overlap) * bool(claim.overlap)],
        )
    )


def _record(details: dict[str, str], extra: bool, dataset: str, architecture: str, claim: Claim) -> dict[str, Any]:
    return {
        "link": details["link"],
        "name": details["title"],
        "authors": details["authors"],
        "additional_data": extra,
        "number_forward_passes": 1,
        "dataset": dataset,
        "venue": details["venue"],
        "architecture": architecture,
        "eps": claim.eps,
        "clean_acc": claim.clean,
        "reported": claim.figure,
        claim.key: claim.figure,
    } | ({"footnote": details["footnote"]} if details["footnote"] else {})


def _prove(original: Original, entry: Path, weights: Path, dataset: str) -> None:
    try:
        with torch.no_grad():
            logits = load_entry(entry, weights, dataset)(original.probe())
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(
            "the export does not load back, and nothing was written; pass the model_args or factory that built "
            f"the model ({' '.join(str(error).split())[:300]})"
        ) from error
    original.prove(logits)
