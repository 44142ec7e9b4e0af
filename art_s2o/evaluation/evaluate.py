"""``evaluate``: stream the data in chunks, run the suite on each, and add up the verdicts."""

import hashlib
import json
import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm.auto import tqdm

from art_s2o.adapters.classifier import Model, bounds_of
from art_s2o.data.fingerprint import DataFingerprint
from art_s2o.data.samples import Data
from art_s2o.evaluation.arena import Tally
from art_s2o.evaluation.chunks import Outcome, Plan, outcome_of
from art_s2o.evaluation.curve import curve_radii
from art_s2o.evaluation.doubts import doubts
from art_s2o.evaluation.gallery import GALLERY_SIZE
from art_s2o.evaluation.inputs import checked_chunks, open_stream, unseen_by
from art_s2o.evaluation.report import Report, Setup
from art_s2o.evaluation.subject import examined
from art_s2o.evaluation.suites import create_suite
from art_s2o.evaluation.union import worst_case
from art_s2o.network import split_normalization
from art_s2o.network.fingerprints import code_fingerprint, fingerprint, witness
from art_s2o.support import hardware, store
from art_s2o.support.group import ALONE, join
from art_s2o.support.hardware import DeviceLike
from art_s2o.support.randomness import seeded
from art_s2o.support.versions import package_versions
from art_s2o.threat import Bounds, Eps, NormLike, ThreatModel

_STATE_VERSION = 2  # chunks that another search saved are done again
_CHUNK_SAMPLES = 1000
_MOST_RADII = 1024
_CHUNK_VALUES = 2**24


def evaluate(
    model: Model,
    x: Data,
    y: ArrayLike | None = None,
    *,
    eps: Eps,
    norm: NormLike = "Linf",
    bounds: Bounds | None = None,
    mask: ArrayLike | None = None,
    attacks: object = "fast",
    batch_size: int = 256,
    device: DeviceLike = None,
    seed: int = 0,
    curve: bool | Sequence[float | str] = False,
    keep_adversarial: bool = True,
    class_names: Sequence[str] | None = None,
    state: store.StrPath | None = None,
    chunk_size: int | None = None,
    prepare: bool = True,
    progress: bool | None = None,
    share: bool = False,
) -> Report:
    """Measure clean and robust accuracy, and give them as a :class:`Report`.

    A sample is robust if the model gets it right and no attack finds an example within eps that it gets wrong. That is
    an upper bound on the truth. The model and the global random state are left as they were.

    Args:
        model: A module that takes raw input, or an ART ``PyTorchClassifier``.
        x: Tensors or arrays with ``y``; or a Dataset or DataLoader alone.
        eps: The radius, in the units of ``bounds``. An array gives one per feature, and a dictionary from norms to
            radii gives a union, against which a sample is robust if it is against each.
        norm: Linf, L2, L1 or a :class:`art_s2o.threat.Norm`.
        bounds: The valid input range: a classifier's ``clip_values``, else [0, 1], if not given.
        mask: 1 where the input may change: one for all samples, or one for each.
        attacks: ``"fast"``, ``"standard"``, ``"paper"``, ``"pgd"``, an attack's name or object, or a list of these.
        batch_size: Samples per pass. It is halved if memory runs out.
        device: Where to run; the model's own device if not given.
        curve: Also measure accuracy at other radii: True for up to twice eps, or a list.
        keep_adversarial: Keep every example in ``report.adversarial``. Without them memory stays flat.
        class_names: What the report calls each output.
        state: A folder for finished chunks. The same call then resumes after a kill.
        chunk_size: Samples that are attacked and saved together.
        prepare: Let attacks use channels-last input and folded BatchNorm, where these prove equal.
        progress: Show a progress bar; on a terminal and for ``standard`` if not given.
        share: Under ``torchrun``, divide the work between the ranks. All must call it, with the same model and data.
    """
    threat = ThreatModel(eps, norm, bounds_of(model, bounds), mask)
    if batch_size < 1 or seed < 0 or (chunk_size is not None and chunk_size < 1):
        raise ValueError("batch_size and chunk_size must be 1 or more, and seed 0 or more")
    specs = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if state is not None and not all(isinstance(spec, str) for spec in specs):
        raise ValueError("a saved state cannot tell attack objects apart; name the attacks, or leave state out")
    x, notes = unseen_by([model], x)
    with seeded(seed), examined(model, device, prepare) as subject:
        group = join(subject.device)[1] if share else ALONE
        stream, shape = open_stream(x, y, threat, [subject])
        if class_names is not None and len(class_names) != subject.num_classes:
            raise ValueError(f"there are {len(class_names)} classes, but the model has {subject.num_classes} outputs")
        suites = [create_suite(specs, member, subject.num_classes, shape, seed) for member in threat.members]
        plans = [
            Plan(subject, member, suite, curve_radii(curve, threat), batch_size, seed, keep_adversarial)
            for member, suite in zip(threat.members, suites, strict=True)
        ]
        plan, suite = plans[0], suites[0]
        slow = "standard" in suite.name
        most = 2 * batch_size if slow else max(batch_size, min(_CHUNK_SAMPLES, _CHUNK_VALUES // math.prod(shape)))
        setup = Setup(
            suite=suite.name,
            standard=all(each.standard for each in suites),
            eps=threat.eps,
            norm=threat.norm.name,
            bounds=[np.array(bound, dtype=str if np.isinf(bound).any() else None).tolist() for bound in threat.bounds],
            sample_shape=list(shape),
            seed=seed,
            chunk_size=chunk_size or most,
            prepare=prepare,
            weights_fingerprint=fingerprint(subject.model),
            code_fingerprint=code_fingerprint(subject.model, shape, threat.bounds),
        )
        if not threat.is_plain:
            setup.threat, setup.radii = str(threat), {member.norm.name: _radii(member) for member in threat.members}
        key = json.dumps([_STATE_VERSION, dict(setup), plan.radii, keep_adversarial, package_versions()])
        setup.witness = witness(subject.model, shape, threat.bounds)
        hidden = True if group.rank else (None if not slow else False) if progress is None else not progress
        outcomes, data, offset = [], DataFingerprint(), 0
        with tqdm(total=stream.length, unit="sample", desc=suite.name, disable=hidden) as bar:
            for number, (inputs, labels) in enumerate(checked_chunks(stream, setup.chunk_size, threat, subject)):
                data.update(inputs, labels)
                if number % group.size == group.rank:
                    parts = {}
                    for each in plans:
                        name = hashlib.sha256(f"{key}{each.threat}{data}".encode()).hexdigest()[:32]
                        path = None if state is None else Path(state) / f"{name}.pt"
                        parts[each.threat] = outcome_of(each, inputs, labels, offset, bar, path)
                    outcomes.append(worst_case(parts))
                offset += len(inputs)
                bar.update(len(inputs))
        shares = group.gather(((str(data), setup.weights_fingerprint, suite.name, str(threat)), outcomes))
    if len({task for task, _ in shares}) > 1:
        raise ValueError("the ranks were given different data, models or attacks, so they cannot share the work")
    plan.batch_size = min(each.batch_size for each in plans)
    plan.suite.warnings = [warning for each in suites for warning in each.warnings]
    setup.batch_size, setup.device = plan.batch_size, hardware.describe(subject.device).name
    setup.architecture = type(split_normalization(subject.model)[0]).__name__
    setup.data_fingerprint, setup.versions = str(data), package_versions()
    outcomes = sorted(chain.from_iterable(part for _, part in shares), key=lambda outcome: outcome["offset"])
    described = chain.from_iterable(outcome["attack_settings"].items() for outcome in outcomes)
    setup.attack_settings = {name: settings for name, settings in described if settings}
    names = [str(name) for name in (range(subject.num_classes) if class_names is None else class_names)]
    report = _add_up(outcomes, plan, setup, names, as_numpy=isinstance(x, np.ndarray))
    report.warnings += [*notes, *doubts(report, threat)]
    if plan.batch_size < batch_size:
        report.warnings.append(f"memory ran out, so the batch size was lowered to {plan.batch_size}")
    return report


def _radii(threat: ThreatModel) -> object:
    weights = threat.geometry(torch.device("cpu"))[1]
    return (threat.eps * weights.double()).float().tolist() if 1 < weights.numel() <= _MOST_RADII else threat.eps


def _add_up(outcomes: Sequence[Outcome], plan: Plan, setup: Setup, names: list[str], as_numpy: bool) -> Report:
    def joined(key: str) -> Tensor | np.ndarray:
        tensor = torch.cat([outcome[key] for outcome in outcomes])
        return tensor.numpy() if as_numpy else tensor

    tallies: dict[str, Tally] = {}
    for record in chain.from_iterable(outcome["tallies"] for outcome in outcomes):
        blank = Tally(record["name"], record["survivors_only"], norm=record.get("norm", ""))
        tally = tallies.setdefault(blank.title, blank)
        for key in record.keys() - {"name", "survivors_only", "norm"}:
            setattr(tally, key, getattr(tally, key) + record[key])
    count = sum(len(outcome["labels"]) for outcome in outcomes)
    warnings = [*plan.suite.warnings, *chain.from_iterable(outcome["warnings"] for outcome in outcomes)]
    warnings += [
        f"{tally.title} returned {tally.rejected} examples over budget or out of range, which count as failures"
        for tally in tallies.values()
        if tally.rejected
    ]
    if (
        any(t.name == "square" and t.newly_broken > 0.002 * count for t in tallies.values())
        and "standard" in plan.suite.name
    ):
        warnings.append(
            "Square broke samples that the gradient attacks left, a sign of masked gradients; run the fast suite too"
        )
    reasons = list(chain.from_iterable(outcome["doubts"] for outcome in outcomes))
    warnings[:0] = [f"the robust accuracy is unreliable: {reason}" for reason in reasons]
    report = Report(
        labels=joined("labels"),
        correct=joined("correct"),
        robust=joined("robust"),
        adversarial=joined("adversarial") if plan.keep_adversarial else None,
        class_names=names,
        attacks=list(tallies.values()),
        curve=[],
        unreliable=bool(reasons),
        warnings=list(dict.fromkeys(warnings)),
        examples=list(chain.from_iterable(outcome["examples"] for outcome in outcomes))[:GALLERY_SIZE],
        seconds=sum(outcome["seconds"] for outcome in outcomes),
        setup=setup,
    )
    if any(outcome["chances"] is not None for outcome in outcomes):
        parts = [
            torch.stack([o["correct"], o["robust"]], 1) if o["chances"] is None else o["chances"] for o in outcomes
        ]
        clean, robust = torch.cat(parts).double().mean(0).tolist()
        report.expected = clean, min(clean, robust)
    if members := outcomes[0].get("by_threat"):
        report.by_threat = {name: sum(o["by_threat"][name] for o in outcomes) / count for name in members}
    known = {plan.threat.eps: report.robust_accuracy, 0.0: report.clean_accuracy}
    for radius in plan.radii:  # a random model's other points are by most draws, which may lie on the wrong side
        found = known[radius] if radius in known else sum(outcome["standing"][radius] for outcome in outcomes) / count
        found = max(found, report.robust_accuracy) if radius < plan.threat.eps else found
        report.curve.append((radius, min([found, *(accuracy for _, accuracy in report.curve)])))
    return report
