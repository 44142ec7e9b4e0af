"""What each peer calls a norm. A norm that a peer lacks cannot be given to its attacks."""

import math

from art_s2o.threat import ThreatModel

_NAMES: dict[str, dict[str, str | float]] = {
    "Linf": {"ART": math.inf, "torchattacks": "Linf", "AutoAttack": "Linf"},
    "L2": {"ART": 2, "torchattacks": "L2", "AutoAttack": "L2"},
}


def why_not(peer: str, threat: ThreatModel) -> str | None:
    return None if peer in _NAMES.get(threat.norm.name, {}) else f"{peer} does not have the norm {threat.norm.name}"


def norm_for(peer: str, threat: ThreatModel) -> str | float:
    if reason := why_not(peer, threat):
        raise ValueError(reason)
    return _NAMES[threat.norm.name][peer]
