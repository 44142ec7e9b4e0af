"""Attacks of torchattacks and ART as ours: callables from (model, x, y) to adversarial x.

Each runs on the model that it is called with, preprocessing included, whatever model it was built on.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from art_s2o.adapters.classifier import Classifier, is_a, move_classifier
from art_s2o.adapters.guard import Proxy, UnitBox, guarded, rebound
from art_s2o.adapters.norms import fixed_norm, norm_for
from art_s2o.attacks import PGD, Attack
from art_s2o.data.arrays import as_tensor
from art_s2o.network import Forward, count_classes
from art_s2o.network.fingerprints import spelled_out
from art_s2o.support.imports import import_extra
from art_s2o.support.store import State
from art_s2o.threat import Bounds, NormLike, ThreatModel, find_norm, largest_radius, names_norm, parse_eps

_NO_SETTINGS = {"model", "model_name", "device", "estimator", "summary_writer", "verbose", "supported_mode"}
_RECORD = "recorded_settings"
_PLAIN_PGD = {"PGD", "PGDL2", "TPGD", "ProjectedGradientDescent", "ProjectedGradientDescentPyTorch"}


def _is_torchattack(value: object) -> bool:
    return is_a(value, "torchattacks", "Attack")


def _is_art_attack(value: object) -> bool:
    return is_a(value, "art", "EvasionAttack")


class Declared(NamedTuple):
    """What an attack object says of itself, in the units of the bounds. ``steps`` is set for plain PGD alone."""

    eps: Any = None
    norm: NormLike | None = None
    steps: int | None = None
    step_size: float | None = None
    mask: Tensor | None = None


def declared(attack: Any, bounds: Bounds) -> Declared:
    name = type(attack).__name__
    if isinstance(attack, PGD):
        return Declared(attack.threat.arguments["eps"], attack.threat.norm.name, mask=attack.threat.mask)
    if _is_torchattack(attack):
        low, high = ThreatModel(0, bounds=bounds).extent
        unit = 1.0 if low >= 0 and high <= 1 else high - low
        if math.isinf(unit):
            raise ValueError("torchattacks works on input in a finite range; give finite bounds or use an ART attack")
        norm = getattr(attack, "norm", fixed_norm(name))
        steps, step_size = "steps", "alpha"
    elif _is_art_attack(attack):
        unit, norm, steps, step_size = 1.0, getattr(attack, "norm", None), "max_iter", "eps_step"
    else:
        return Declared()
    eps = None if getattr(attack, "eps", None) is None else parse_eps(attack.eps, f"the eps of {name}")
    eps = unit * eps if isinstance(eps, float) else eps
    if name in _PLAIN_PGD:
        return Declared(eps, norm, getattr(attack, steps), unit * largest_radius(getattr(attack, step_size), step_size))
    return Declared(eps, norm)


def _plain(attack: object) -> State:
    """An attack object's settings as JSON holds them, with those of the attacks that it is made of."""

    def plain(value: object) -> object:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if _is_torchattack(value) or _is_art_attack(value):
            return _plain(value)
        exact = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
        return value if exact else str(value) if isinstance(value, ThreatModel) else spelled_out(value)

    names = [name for name in (*vars(attack), *getattr(attack, "attack_params", ())) if not name.startswith("_")]
    own = {name: plain(getattr(attack, name, None)) for name in names if name not in _NO_SETTINGS}
    return {"class": type(attack).__name__} | own


def recorded(attack: Attack, settings: State) -> Attack:
    vars(attack)[_RECORD] = settings
    return attack


def settings_of(attack: Attack) -> State:
    """For a report. Those of a peer's attack are filled in when it is built, at its first call."""
    attack = getattr(attack, "__self__", attack)
    return _plain(attack) if isinstance(attack, PGD) else getattr(attack, "__dict__", {}).get(_RECORD, {})


def _refuse_targeted(attack: Any) -> None:
    picks_its_own = _is_torchattack(attack) and callable(attack._target_map_function)
    if getattr(attack, "targeted", False) and not picks_its_own:
        raise ValueError(
            f"{type(attack).__name__} is targeted, and would take the true labels for its targets; make it untargeted"
        )


def _refuse_other_threat(attack: Any, threat: ThreatModel) -> None:
    own, peer = declared(attack, threat.bounds), "ART" if _is_art_attack(attack) else "torchattacks"
    norm = find_norm(own.norm).name if own.norm and own.eps is not None and names_norm(own.norm) else None
    radii = isinstance(own.eps, list) and threat.norm.per_feature and norm == threat.norm.name
    if not (radii and str(ThreatModel(own.eps, threat.norm, threat.bounds)) == str(threat)):
        norm_for(peer, threat, type(attack).__name__, norm)


def _run_torchattack(build: Callable[[Proxy, UnitBox, int], Any], threat: ThreatModel) -> Attack:
    def run(model: Forward, x: Tensor, y: Tensor) -> Tensor:
        with guarded(model, x.device):
            box = UnitBox(threat, x)
            proxy = Proxy(model, x.device, box.decode)
            attack = build(proxy, box, count_classes(proxy, box.encode(x)))
            record.update(record or _plain(attack))
            with rebound(attack, _is_torchattack, {"model": proxy, "device": x.device}.get):
                return box.decode(attack(box.encode(x).clone(), y.long()).detach())

    record: State = {}
    return recorded(run, record)


def _run_art_attack(build: Callable[[Classifier, int], Any], threat: ThreatModel) -> Attack:
    from art.estimators.classification import PyTorchClassifier

    def run(model: Forward, x: Tensor, y: Tensor) -> Tensor:
        with guarded(model, x.device):
            proxy = Proxy(model, x.device)
            classes = count_classes(proxy, x)
            clipped = math.isfinite(sum(threat.extent)) and (threat.low < threat.high).all()
            options = {"clip_values": threat.bounds if clipped else None, "device_type": "gpu" if x.is_cuda else "cpu"}

            def classifier(loss: nn.Module | None) -> PyTorchClassifier:
                built = PyTorchClassifier(proxy, loss or nn.CrossEntropyLoss(), tuple(x.shape[1:]), classes, **options)
                move_classifier(built, x.device)
                return built

            def replace(_: str, old: object) -> object:  # some attacks keep a classifier with a loss of their own
                return classifier(getattr(old, "_loss", None)) if is_a(old, "art", "BaseEstimator") else old

            attack = build(classifier(None), len(x))
            record.update(record or _plain(attack))
            with rebound(attack, _is_art_attack, replace):
                labels = np.eye(classes, dtype=np.float32)[y.cpu().numpy()]
                return as_tensor(attack.generate(x.detach().contiguous().cpu().numpy().copy(), labels)).to(x)

    record: State = {}
    return recorded(run, record)


def adapt(attack: Any, threat: ThreatModel) -> Attack:
    """Guard an attack object of torchattacks or ART. A callable of (model, x, y) is one of ours already."""
    _refuse_targeted(attack)
    if _is_torchattack(attack) or _is_art_attack(attack):
        _refuse_other_threat(attack, threat)
    if _is_torchattack(attack):
        if attack.normalization_used is not None:
            raise ValueError(
                "set_normalization_used was called on this attack, so it expects normalised input. "
                "Put the normalisation in the model and leave that call out"
            )
        return _run_torchattack(lambda *_: attack, threat)
    if _is_art_attack(attack):
        return _run_art_attack(lambda *_: attack, threat)
    if not callable(attack) or isinstance(attack, type):
        raise ValueError(f"{attack!r} is no attack: pass one of ART or torchattacks, or a callable of (model, x, y)")
    return attack


def _arguments(cls: type, offered: Mapping[str, object], options: Mapping[str, object]) -> State:
    parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if unknown := set(options) - set(parameters):
        raise ValueError(f"{cls.__name__} has no option {min(unknown)!r}; it has {', '.join(list(parameters)[2:])}")
    return {name: value for name, value in offered.items() if name in parameters} | dict(options)


def _find(module: ModuleType, name: str) -> type:
    found = {key.lower(): value for key, value in vars(module).items() if isinstance(value, type)}
    if name.lower() not in found:
        raise ValueError(f"{module.__name__} has no attack {name!r}")
    return found[name.lower()]


def _norm_of(cls: type, peer: str, threat: ThreatModel) -> str | float:
    takes = _arguments(cls, {"eps": None, "norm": None}, {})
    return norm_for(peer, threat, cls.__name__, fixed_norm(cls.__name__) if list(takes) == ["eps"] else None)


def from_torchattacks(name: str, threat: ThreatModel, options: Mapping[str, object]) -> Attack:
    """By class name. eps, the norm and the class count are filled in, and a step size that follows from eps."""
    cls = _find(import_extra("torchattacks", "torchattacks"), name)
    norm = _norm_of(cls, "torchattacks", threat)
    _arguments(cls, {}, options)

    def build(proxy: Proxy, box: UnitBox, classes: int) -> Any:
        offered = {"eps": box.eps, "alpha": box.eps / 4, "norm": norm, "n_classes": min(classes, 10)}
        return cls(proxy, **_arguments(cls, offered, options))

    return _run_torchattack(build, threat)


def from_art(name: str, threat: ThreatModel, options: Mapping[str, object]) -> Attack:
    """By class name, with the same settings filled in and the progress bar off."""
    from art.attacks import evasion

    cls = _find(evasion, name)
    norm = _norm_of(cls, "ART", threat)
    offered = {"eps": threat.eps, "eps_step": threat.eps / 4, "norm": norm, "targeted": False, "verbose": False}
    _arguments(cls, {}, options)
    if options.get("targeted"):
        raise ValueError(f"a targeted {name} would take the true labels for its targets")
    return _run_art_attack(
        lambda classifier, count: cls(classifier, **_arguments(cls, offered | {"batch_size": count}, options)), threat
    )
