"""From what ``attacks=`` names to the stages that run on each chunk."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import yaml
from torch import Tensor, nn

from art_s2o.adapters import autoattack
from art_s2o.adapters.attacks import Declared, adapt, declared, from_art, from_torchattacks, recorded, settings_of
from art_s2o.adapters.guard import Proxy
from art_s2o.attacks import BIM, FGSM, MIFGSM, PGD, Attack, MarginPGD
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.audit import audit
from art_s2o.evaluation.fast import run_fast
from art_s2o.network import Forward
from art_s2o.support.store import State
from art_s2o.threat import ThreatModel, parse_radius

Stage = Callable[[Arena], None]

_SUITES = {"paper": ("fgsm", "pgd-20", "pgd-100", "cw-20"), "pgd": ("pgd-20", "cw-20")}
_OURS: dict[str, Callable[..., PGD]] = {"fgsm": FGSM, "bim": BIM, "mifgsm": MIFGSM, "pgd": PGD, "cw": MarginPGD}
_FROM_ART = {"cw-l2": "CarliniL2Method", "deepfool": "DeepFool"}
ATTACKS = {
    "fast": "The default: a search that spends its passes on the samples nearest to falling, and sees through defences",
    "standard": "The official AutoAttack",
    **{name: ", ".join(parts) for name, parts in _SUITES.items()},
    ", ".join(f"{name}[-STEPS]" for name in _OURS): "Ours; options follow a colon, as in pgd:restarts=5",
    ", ".join(autoattack.PARTS): "One of AutoAttack's",
    ", ".join([*_FROM_ART, "art.NAME"]): "ART's",
    "torchattacks.NAME": "torchattacks'",
}


@dataclass
class Suite:
    name: str
    stages: list[Stage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    standard: bool = False
    settings: dict[str, State] = field(default_factory=dict)  # a peer's attack fills its own in when it runs


def _options(text: str) -> State:
    options = {}
    for item in filter(None, text.split(",")):
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"an attack's options have the form name=value, not {item!r}")
        number = re.fullmatch(r"[\d.]+(/[\d.]+|e-?\d+)", value.strip())
        options[name.strip()] = parse_radius(value, name) if number else yaml.safe_load(value)
    return options


def create_attack(
    spec: object, threat: ThreatModel, num_classes: int, shape: tuple[int, ...], seed: int
) -> tuple[str, Attack]:
    """An attack and its name in a report, from an object or from ``name[:option=value,...]``."""
    if not isinstance(spec, str):
        name = getattr(spec, "__name__", type(spec).__name__)
        package = type(spec).__module__.partition(".")[0]
        name = _peer_name(package, name) if package in ("art", "torchattacks") else name
        if (
            type(spec) is PGD
            and not threat.is_plain
            and str(threat) in map(str, spec.threat.members)
            and not spec.targeted
        ):
            return name, spec.run
        return name, _as_module_attack(adapt(spec, threat))
    name, _, text = spec.strip().partition(":")
    options, (package, _, peer) = _options(text), name.partition(".")
    name = name.lower().replace("mi-fgsm", "mifgsm")
    if peer and package in ("art", "torchattacks"):
        build = from_art if package == "art" else from_torchattacks
        return _peer_name(package, spec.partition(".")[2]), build(peer, threat, options)
    if name in _FROM_ART:
        return spec, from_art(_FROM_ART[name], threat, options)
    if name in autoattack.PARTS:
        if reason := autoattack.obstacle(name, num_classes, shape, threat) or (options and f"{name} takes no options"):
            raise ValueError(reason)
        return name, autoattack.Part(name, threat, num_classes, seed)
    if (match := re.fullmatch(r"([a-z]+)-?(\d*)", name)) and match[1] in _OURS:
        options = ({"steps": int(match[2])} if match[2] else {}) | options
        try:
            attack = _OURS[match[1]](**threat.arguments, **options)
        except TypeError as error:
            raise ValueError(f"cannot build the attack {spec!r}: {error}") from None
        adapt(attack, threat)
        return spec.upper() if not text else spec, attack.run
    raise ValueError(f"unknown attack {spec!r}; use {', '.join(ATTACKS)}")


def _peer_name(package: str, name: str) -> str:
    """Both peers have a weaker ensemble under AutoAttack's name."""
    return f"{package}.{re.sub('autoattack', 'ensemble', name, flags=re.IGNORECASE)}"


def _as_module_attack(attack: Attack) -> Attack:
    def run(model: Forward, x: Tensor, y: Tensor) -> Tensor:
        return attack(model if isinstance(model, nn.Module) else Proxy(model, x.device), x, y)

    return recorded(run, settings_of(attack))


def _run(name: str, attack: Attack, survivors_only: bool, arena: Arena) -> None:
    arena.run(name, attack, survivors_only=survivors_only)
    if isinstance(attack, autoattack.Part):
        arena.warnings += [re.sub(r"are \d+ points", "are points", warning) for warning in attack.warnings]
        attack.warnings.clear()


def create_suite(
    specs: Sequence[object], threat: ThreatModel, num_classes: int, shape: tuple[int, ...], seed: int
) -> Suite:
    if not specs:
        raise ValueError("attacks is empty; leave it out for the fast suite")
    suite, names, taken = Suite(""), [], set[str]()
    for spec in specs:
        word = spec.strip().lower() if isinstance(spec, str) else None
        names.append(word if word in ("fast", "standard", *_SUITES) else None)
        if word == "fast":
            suite.stages.append(run_fast)
            continue
        parts = _SUITES.get(word or "", (spec,))
        if word == "standard":
            parts = tuple(
                name for name in autoattack.STANDARD if not autoattack.obstacle(name, num_classes, shape, threat)
            )
            parts = parts or autoattack.STANDARD  # the first then says why none can run
            departures = autoattack.departures(num_classes, shape, threat)
            suite.standard = len(specs) == 1 and not departures
            if departures:
                suite.warnings.append(f"this result is not standard: {'; '.join(departures)}")
        for part in parts:
            name, attack = create_attack(part, threat, num_classes, shape, seed)
            name = name if name not in taken else f"{name} ({len(taken) + 1})"
            taken.add(name)
            suite.settings[name] = settings_of(attack)
            suite.stages.append(partial(_run, name, attack, word == "standard"))
        names[-1] = names[-1] or name
        own = declared(spec, threat.bounds)
        if own.eps is not None and not _is_for(own, threat):
            built = f"eps={own.eps:g} and norm {own.norm}" if isinstance(own.eps, float) else "other radii"
            suite.warnings.append(f"{name} was built for {built}, and not for {threat}")
    if run_fast not in suite.stages:
        suite.stages.append(audit)
    suite.name = " + ".join(map(str, names))
    return suite


def _is_for(own: Declared, threat: ThreatModel) -> bool:
    try:
        members = ThreatModel(own.eps, own.norm or threat.norm, threat.bounds, own.mask).members
    except ValueError:
        return False
    return any(
        str(member.with_eps(threat.eps)) == str(threat) and math.isclose(member.eps, threat.eps, rel_tol=1e-4)
        for member in members
    )
