"""What each peer calls a norm, and which threats its attacks can honour. Any other is refused."""

import math

from art_s2o.threat import ThreatModel

_NAMES: dict[str, dict[str, str | float]] = {
    "Linf": {"ART": math.inf, "torchattacks": "Linf", "AutoAttack": "Linf"},
    "L2": {"ART": 2, "torchattacks": "L2", "AutoAttack": "L2"},
    "L1": {"ART": 1, "torchattacks": "L1", "AutoAttack": "L1"},
}
# Most of the peers' attacks lack these norms, also where they take the argument.
_ONLY = {
    "L1": {
        *("FAB", "EADL1", "EADEN", "SparseFool", "ElasticNet", "BrendelBethgeAttack", "FastGradientMethod"),
        *("ProjectedGradientDescent", "ProjectedGradientDescentPyTorch", "ProjectedGradientDescentNumpy"),
        *("AutoProjectedGradientDescent", "AutoConjugateGradient", "MomentumIterativeMethod"),
    }
}
_FIXED = {
    "PGDL2": "L2",
    "PGDRSL2": "L2",
    "CW": "L2",
    "DeepFool": "L2",
    "EADL1": "L1",
    "EADEN": "L1",
    "SparseFool": "L1",
}


def fixed_norm(attack: str) -> str:
    """That of an attack which has no argument for it."""
    return _FIXED.get(attack, "Linf")


def why_not(peer: str, threat: ThreatModel, attack: str = "", own_norm: str | None = None) -> str | None:
    """``own_norm`` is the one that the ``attack`` measures its eps in, if that is fixed."""
    name, norm = f"{peer}'s {attack}" if attack else peer, threat.norm.name
    if not threat.is_plain:
        return f"{name} knows one norm and one radius, and cannot honour {threat}; use fast or an attack of ours"
    if peer not in _NAMES.get(norm, {}) or (attack and attack not in _ONLY.get(norm, [attack])):
        return f"{name} does not have the norm {norm}"
    return None if own_norm in (None, norm) else f"{name} attacks at {own_norm}, and the threat is {threat}"


def norm_for(peer: str, threat: ThreatModel, attack: str = "", own_norm: str | None = None) -> str | float:
    if reason := why_not(peer, threat, attack, own_norm):
        raise ValueError(reason)
    return _NAMES[threat.norm.name][peer]
