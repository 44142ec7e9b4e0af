"""Everything that RobustBench's model zoo asks of a submission."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from art_s2o import store
from art_s2o.data.sources import dataset_name
from art_s2o.evaluation import Report
from art_s2o.export.admission import objections
from art_s2o.export.boards import BOARDS, Board, find_board, shortfalls
from art_s2o.export.entry import entry_source, load_entry, zoo_weights
from art_s2o.export.source import Source, check_name
from art_s2o.models import Origin
from art_s2o.models.preact_resnet import PreActResNet18
from art_s2o.models.wide_resnet import WideResNet
from art_s2o.network import Ensemble, fingerprint
from art_s2o.randomness import seeded
from art_s2o.tables import escape_markdown
from art_s2o.threat import ThreatModel
from art_s2o.units import format_radius

_PREPROCESSING_SIDES = {"Res256Crop224": 224, "BicubicRes256Crop224": 224, "Res224": 224, "Crop288": 288}


@dataclass
class Submission:
    """The files of an export, its ``model_info`` record, and what still keeps it from being submitted."""

    folder: Path
    weights: Path
    entry: Path
    model_info: Path
    issue: Path
    checksums: Path
    info: dict[str, Any]
    missing: list[str]
    admissible: bool = True


def _architecture(net: nn.Module, origin: Origin | None) -> tuple[str, str | None]:
    """The leaderboard's name for the architecture, and the zoo's own class that loads these weights, if one does."""
    if origin is not None:
        return origin.name.rpartition(":")[2], None
    if isinstance(net, Ensemble):
        return f"Ensemble of {len(net.members)}", None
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
    return type(net).__name__, None


def _issue(
    name: str,
    info: dict[str, Any],
    norm: str,
    zoo_class: str | None,
    links: dict[str, str],
    missing: list[str],
    lesser: Report | None,
) -> str:
    def text(value: str) -> str:
        return escape_markdown(value) if value else "(missing)"

    method = "AutoAttack, standard version" if info["autoattack_acc"] else ""
    lines = [f"# [New Model] {name}", ""]
    if missing:
        lines += ["**Not ready to submit:**", "", *(f"- {escape_markdown(item)}" for item in missing), ""]
    if lesser is not None:
        lines += [
            f"For reference only, and no leaderboard figure: {lesser.clean_accuracy:.2%} clean and "
            f"{lesser.robust_accuracy:.2%} robust on {lesser.samples:,} samples at {lesser.threat} "
            f"under the suite {escape_markdown(lesser.suite)}.",
            "",
        ]
    lines += [
        "## Paper Information",
        "",
        f"- **Paper Title**: {text(info['name'])}",
        f"- **Paper URL**: {text(info['link'])}",
        f"- **Paper authors**: {text(info['authors'])}",
        "",
        "## Leaderboard Claim(s)",
        "",
        "### Model 1",
        "",
        f"- **Architecture**: {text(info['architecture'])}",
        f"- **Dataset**: {text(info['dataset'])}",
        f"- **Threat Model**: {norm}",
        f"- **eps**: {info['eps']}",
        f"- **Clean accuracy**: {text(info['clean_acc'])}",
        f"- **Robust accuracy**: {text(info['autoattack_acc'])}",
        f"- **Additional data**: {str(info['additional_data']).lower()}"
        + (f" ({text(info['footnote'])})" if "footnote" in info else ""),
        f"- **Evaluation method**: {text(method)}",
        f"- **Checkpoint and code**: {text(links['checkpoint_url'])}, {text(links['code_url'])}",
        "",
        "## Model Zoo",
        "",
        "- [x] Add this model to the Model Zoo.",
        f"- [{'x' if zoo_class else ' '}] The zoo has its architecture"
        + (
            f": `{zoo_class}`, behind the normalisation in the attached entry."
            if zoo_class
            else ". If not, the attached entry builds it."
        ),
        "- [ ] The weights may be released under the MIT licence. (Tick this, or name another licence.)",
    ]
    return "\n".join(lines) + "\n"


def _no_board(dataset: str, threat: ThreatModel) -> str:
    boards = ", ".join(f"{board.dataset} {board.threat}" for board in BOARDS)
    return f"{dataset} at {threat} belongs to no board of RobustBench, which has {boards}"


def _judge(
    report: Report | None, board: Board, weights: str, imagenet: store.StrPath | None, preprocessing: str
) -> list[str]:
    reasons = ["there is no report"] if report is None else shortfalls(report, board, weights, imagenet, preprocessing)
    needed = f"autoattack_acc needs the standard suite on these weights and the {board.samples:,} test images"
    return [f"{needed}: {'; '.join(reasons)}"] if reasons else []


def export_robustbench(
    model: Any,
    name: str,
    out_dir: store.StrPath,
    *,
    dataset: str,
    norm: Any = "Linf",
    eps: float | str,
    report: Report | store.StrPath | None = None,
    title: str = "",
    link: str = "",
    authors: str = "",
    venue: str = "",
    additional_data: bool = False,
    footnote: str = "",
    checkpoint_url: str = "",
    code_url: str = "",
    factory: str | Callable[..., nn.Module] | None = None,
    model_args: dict[str, Any] | None = None,
    input_shape: Sequence[int] | None = None,
    bounds: Any = None,
    preprocessing: str = "Res256Crop224",
    imagenet: store.StrPath | None = None,
    overwrite: bool = False,
) -> Submission:
    """Write a submission into ``out_dir``, which ``robustbench.load_model`` takes as its ``model_dir``.

    Args:
        model: A module, also compiled, distributed or averaged, or an ART ``PyTorchClassifier``.
        name: The model's id: first author, year and first word of the title.
        eps: In [0, 1] units, like the export's input.
        report: A report or its JSON file. Only a ``standard`` one on these weights, the board's test set and the
            board's eps fills in the accuracies, and only for a model that RobustBench admits.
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
    threat = ThreatModel(eps, norm)
    report = report if report is None or isinstance(report, Report) else Report.load(report)
    board, known = find_board(dataset, threat.norm, threat.eps), next((b for b in BOARDS if b.dataset == dataset), None)
    if known is not None:
        wanted = (3, *[_PREPROCESSING_SIDES[preprocessing]] * 2) if dataset == "imagenet" else known.shape
        input_shape = input_shape or wanted
    source = Source.of(model, input_shape or (report.setup["sample_shape"] if report else None), bounds)
    if known is not None and (source.num_classes, source.shape) != (known.num_classes, wanted):
        raise ValueError(
            f"{dataset} has {known.num_classes} classes and samples of shape {wanted}, "
            f"but the model has {source.num_classes} outputs and takes {source.shape}"
        )
    origin, weights_fingerprint = source.origin(factory, model_args), fingerprint(source.model)
    own_report = report if report is not None and report.setup["weights_fingerprint"] == weights_fingerprint else None
    barred = objections(source, own_report)
    if barred:
        missing = [f"RobustBench does not admit this model, and AutoAttack would overrate it: {'; '.join(barred)}"]
    elif board is None:
        missing = [_no_board(dataset, threat)]
    else:
        missing = _judge(report, board, weights_fingerprint, imagenet, preprocessing)
    accepted, lesser = None if missing else report, own_report if missing and not barred else None
    robust = "" if accepted is None else f"{100 * accepted.robust_accuracy:.2f}"
    architecture, zoo_class = _architecture(source.net, origin)
    if board is None:
        footnote = f"Belongs to no RobustBench board. {footnote}".strip()
    info: dict[str, Any] = {
        "link": link,
        "name": title,
        "authors": authors,
        "additional_data": bool(additional_data),
        "number_forward_passes": 1,
        "dataset": dataset,
        "venue": venue,
        "architecture": architecture,
        "eps": format_radius(threat.eps),
        "clean_acc": "" if accepted is None else f"{100 * accepted.clean_accuracy:.2f}",
        "reported": robust,
        "autoattack_acc": robust,
    } | ({"footnote": footnote} if footnote else {})
    links = {"checkpoint_url": checkpoint_url, "code_url": code_url}
    if blank := [
        key
        for key, value in {"title": title, "link": link, "authors": authors, "venue": venue, **links}.items()
        if not value
    ]:
        missing.append(f"not given: {', '.join(blank)}")

    out, place = Path(out_dir), Path(dataset, threat.norm)
    files = {
        "weights": place / f"{name}.pt",
        "entry": "model_zoo" / place / f"{name}.py",
        "model_info": "model_info" / place / f"{name}.json",
        "issue": "submission" / place / f"{name}.md",
        "checksums": "submission" / place / f"{name}.sha256",
    }
    weights = zoo_weights(source, origin, dataset)
    if not overwrite:
        _refuse_to_replace(out / files["weights"], out / files["model_info"], weights, info)
    with store.staged(out) as stage, seeded(0):
        store.write_state(stage / files["weights"], weights)
        store.write_text(stage / files["entry"], entry_source(source, origin, name, dataset, preprocessing))
        try:
            with torch.no_grad():
                logits = load_entry(stage / files["entry"], stage / files["weights"], dataset)(source.probe())
        except (RuntimeError, TypeError, AssertionError) as error:
            raise ValueError(
                "the export does not load back, and nothing was written; pass the model_args or factory that built "
                f"the model ({' '.join(str(error).split())[:300]})"
            ) from error
        source.prove(logits)
        store.write_text(stage / files["model_info"], json.dumps(info, indent=2) + "\n")
        store.write_text(stage / files["issue"], _issue(name, info, threat.norm, zoo_class, links, missing, lesser))
        if accepted is not None:
            accepted.save(stage / "submission" / place / f"{name}.report.json")
        written = sorted(path.relative_to(stage) for path in stage.rglob("*") if path.is_file())
        sums = [f"{hashlib.sha256((stage / path).read_bytes()).hexdigest()}  {path.as_posix()}\n" for path in written]
        store.write_text(stage / files["checksums"], "".join(sums))
    if accepted is None:
        (out / "submission" / place / f"{name}.report.json").unlink(missing_ok=True)
    return Submission(
        out, **{key: out / path for key, path in files.items()}, info=info, missing=missing, admissible=not barred
    )


def _refuse_to_replace(
    weights_path: Path, info_path: Path, weights: dict[str, torch.Tensor], info: dict[str, Any]
) -> None:
    if not weights_path.exists():
        return
    old = store.read_state(weights_path)
    if old.keys() != weights.keys() or not all(torch.equal(old[key], value) for key, value in weights.items()):
        raise ValueError(f"{weights_path} holds other weights; choose another name or folder, or pass overwrite")
    if info_path.exists() and store.read_json(info_path).get("autoattack_acc") and not info["autoattack_acc"]:
        raise ValueError(
            f"{info_path} has an AutoAttack figure that this export would drop; give the report, or pass overwrite"
        )
