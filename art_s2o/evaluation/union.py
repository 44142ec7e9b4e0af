"""A sample is robust to a union if it is robust to each member."""

from collections.abc import Mapping

import torch
from torch import Tensor

from art_s2o.evaluation.chunks import Outcome
from art_s2o.evaluation.gallery import GALLERY_SIZE
from art_s2o.threat import ThreatModel


def _chances(outcome: Outcome) -> Tensor:
    verdicts = torch.stack([outcome["correct"], outcome["robust"]], 1).float()
    return verdicts if outcome["chances"] is None else outcome["chances"]


def worst_case(outcomes: Mapping[ThreatModel, Outcome]) -> Outcome:
    """One chunk's outcome from those against each member. The example kept is the first member's that has one."""
    parts = list(outcomes.values())
    if len(parts) == 1:
        return parts[0]
    chances = torch.stack(list(map(_chances, parts)))
    worst = chances[..., 1].argmin(0), torch.arange(chances.shape[1])
    joined = {key: torch.stack([part[key] for part in parts]).all(0) for key in ("correct", "robust")}
    examples = {example["index"]: example for part in parts[::-1] for example in part["examples"]}
    named = [(threat.norm.name, part) for threat, part in outcomes.items()]
    return (
        parts[0]
        | joined
        | {key: [line for part in parts for line in part[key]] for key in ("doubts", "warnings")}
        | {
            "chances": chances[worst] if any(part["chances"] is not None for part in parts) else None,
            "adversarial": None
            if parts[0]["adversarial"] is None
            else torch.stack([part["adversarial"] for part in parts])[worst],
            "attack_settings": {
                f"{n}: {key}": own for n, part in named for key, own in part["attack_settings"].items()
            },
            "tallies": [tally | {"norm": name} for name, part in named for tally in part["tallies"]],
            "examples": [examples[index] for index in sorted(examples)[:GALLERY_SIZE]],
            "seconds": sum(part["seconds"] for part in parts),
            "by_threat": {str(threat): float(_chances(part)[:, 1].sum()) for threat, part in outcomes.items()},
        }
    )
