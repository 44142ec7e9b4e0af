"""The text of RobustBench's "New Model(s)" issue."""

from typing import Any

from art_s2o.export.zoo.claim import Claim
from art_s2o.support.tables import escape_markdown


def issue_text(
    name: str,
    info: dict[str, Any],
    claim: Claim,
    zoo_class: str | None,
    links: dict[str, str],
    missing: list[str],
    licence: str,
) -> str:
    def text(value: str) -> str:
        return escape_markdown(value) if value else "(missing)"

    method = claim.method if claim.figure else ""
    lines = [f"# [New Model] {name}", ""]
    if missing:
        lines += ["**Not ready to submit:**", "", *(f"- {escape_markdown(item)}" for item in missing), ""]
    if (lesser := claim.lesser) is not None:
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
        f"- **Threat Model**: {claim.threat}",
        f"- **eps**: {claim.eps or 'N/A'}",
        f"- **Clean accuracy**: {text(info['clean_acc'])}",
        f"- **Robust accuracy**: {text(claim.figure)}",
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
        licence,
    ]
    return "\n".join(lines) + "\n"
