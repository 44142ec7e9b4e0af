"""``evaluate``: stream the data in chunks, run the suite on each, and add up the verdicts."""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from art_s2o import distributed, hardware, store
from art_s2o.adapters.classifier import as_module, bounds_of
from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.data import draws
from art_s2o.data.arrays import as_inputs, as_labels
from art_s2o.data.fingerprint import DataFingerprint
from art_s2o.data.samples import Samples, Stream
from art_s2o.evaluation.arena import Arena, Tally
from art_s2o.evaluation.curve import curve_radii, trace_curve
from art_s2o.evaluation.doubts import doubts
from art_s2o.evaluation.fast import run_fast
from art_s2o.evaluation.gallery import GALLERY_SIZE, pick_examples
from art_s2o.evaluation.report import Report
from art_s2o.evaluation.subject import Subject, examined
from art_s2o.evaluation.suites import Suite, create_suite
from art_s2o.network import as_logits
from art_s2o.network.fingerprints import agree, code_fingerprint, fingerprint, witness
from art_s2o.randomness import seeded
from art_s2o.threat import ThreatModel
from art_s2o.versions import package_versions

_CHUNK_SAMPLES = 1000
_CHUNK_VALUES = 2**24

Outcome = dict[str, Any]


@dataclass
class _Plan:
    subject: Subject
    threat: ThreatModel
    suite: Suite
    radii: list[float]
    batch_size: int
    seed: int
    keep_adversarial: bool


def _attack_chunk(plan: _Plan, x: Tensor, y: Tensor, offset: int, bar: tqdm) -> Outcome:
    start = time.perf_counter()
    arena = Arena(plan.subject, x, y, plan.threat, plan.batch_size, plan.seed)
    if arena.clean_logits.isnan().any():
        arena.warnings.append("the model returns NaN for some clean samples, which count as wrong")
    for number, stage in enumerate(plan.suite.stages if plan.threat.eps else []):
        with seeded(plan.seed, offset, number):
            stage(arena)
        bar.set_postfix(done=next(reversed(arena.tallies), ""), standing=f"{int(arena.robust.sum())}/{len(x)}")
    with seeded(plan.seed, offset):
        curve = trace_curve(arena, plan.radii, run_fast in plan.suite.stages) if plan.radii else []
    return {
        "offset": offset,
        "labels": y.cpu(),
        "correct": arena.correct.cpu(),
        "robust": arena.robust.cpu(),
        "attack_settings": plan.suite.settings,
        "adversarial": arena.adversarial.cpu() if plan.keep_adversarial else None,
        "tallies": [asdict(tally) for tally in arena.tallies.values()],
        "warnings": arena.warnings,
        "curve": curve,
        "examples": pick_examples(arena, offset) if offset < 4 * _CHUNK_SAMPLES else [],
        "seconds": time.perf_counter() - start,
    }


def _attack_within_memory(plan: _Plan, x: Tensor, y: Tensor, offset: int, bar: tqdm) -> Outcome:
    while True:
        try:
            with seeded(plan.seed, offset):
                return _attack_chunk(plan, x, y, offset, bar)
        except (RuntimeError, MemoryError) as error:
            if not hardware.out_of_memory(error) or plan.batch_size == 1:
                raise
        plan.batch_size //= 2
        torch.cuda.empty_cache()


def _answers(plan: _Plan, x: Tensor, y: Tensor) -> list[Tensor]:
    """The true logit of every sample, and on a few the logits and gradients within the ball, where a defence shows."""
    few, subject = min(8, plan.batch_size), plan.subject
    with seeded(0):
        clean = torch.cat([subject.logits(part) for part in x.split(plan.batch_size)]).gather(1, y[:, None])
        point = plan.threat.around(x[:few].cpu()).sample().to(x.device)
        gradient, logits = input_gradient(lambda x: as_logits(subject.model(x)), margin, point, y[:few])
    return [clean.cpu(), logits.cpu(), gradient.flatten(1).norm(dim=1).cpu()]


def _resume(plan: _Plan, path: Path, x: Tensor, y: Tensor) -> Outcome | None:
    """A finished chunk, if the model still answers as it did."""
    outcome = store.read_spare(path)
    return outcome if outcome and all(map(agree, _answers(plan, x, y), outcome["answers"])) else None


def checked_chunks(stream: Stream, size: int, threat: ThreatModel, subject: Subject) -> Iterator[tuple[Tensor, Tensor]]:
    for x, y in stream.chunks(size):
        x = as_inputs(x, threat, subject.device)
        threat.check(x)
        yield x.clone() if x.is_inference() else x, as_labels(y, subject.num_classes, len(x)).to(subject.device)


def unseen_by(models: Iterable[Any], x: Any) -> tuple[Any, list[str]]:
    """A test set from ``open_split`` without what any model from ``load_model`` has seen, and a note if it had."""
    if not (isinstance(x, Samples) and x.for_testing):
        return x, []
    modules = (module for model in models for module in as_module(model).modules())
    seen = [find() for module in modules if (find := vars(module).get("seen_samples"))]
    rest = draws.without(x, np.concatenate(seen), "To score them on purpose, pass them as arrays") if seen else x
    return rest, draws.left_out(len(x) - len(rest))


def open_stream(x: Any, y: Any, threat: ThreatModel, subjects: Sequence[Subject]) -> tuple[Stream, tuple[int, ...]]:
    """The data, checked against the threat model and each model, and the shape of a sample."""
    stream = Stream(x, y)
    first = as_inputs(stream.peek(), threat)
    for subject in subjects:
        subject.meet(first.to(subject.device))
        stream.check(threat, subject.num_classes)
    return stream, tuple(first.shape[1:])


def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    eps: float | str,
    norm: Any = "Linf",
    bounds: Any = None,
    attacks: Any = "fast",
    batch_size: int = 256,
    device: str | torch.device | None = None,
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
    """Measure clean and robust accuracy. The model and the global random state are left as they were.

    Args:
        model: A module that takes raw input, or an ART ``PyTorchClassifier``.
        x: Tensors or arrays with ``y``; or a Dataset or DataLoader alone.
        eps: The radius, in the units of ``bounds``.
        bounds: The valid input range: a classifier's ``clip_values``, else [0, 1], if not given.
        attacks: ``"fast"``, ``"standard"``, ``"paper"``, ``"pgd"``, an attack's name or object, or a list of these.
        device: Where to run; the model's own device if not given.
        curve: Also measure accuracy at other radii: True for up to twice eps, or a list.
        keep_adversarial: Keep every example in ``report.adversarial``. Without them memory stays flat.
        state: A folder for finished chunks. The same call then resumes after a kill.
        chunk_size: Samples that are attacked and saved together.
        prepare: Let attacks use channels-last input and folded BatchNorm, where these prove equal.
        progress: Show a progress bar; on a terminal and for ``standard`` if not given.
        share: Under ``torchrun``, divide the work between the ranks. All must call it, with the same model and data.
    """
    threat = ThreatModel(eps, norm, bounds_of(model, bounds))
    if batch_size < 1 or seed < 0 or (chunk_size is not None and chunk_size < 1):
        raise ValueError("batch_size and chunk_size must be 1 or more, and seed 0 or more")
    specs = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if state is not None and not all(isinstance(spec, str) for spec in specs):
        raise ValueError("a saved state cannot tell attack objects apart; name the attacks, or leave state out")
    x, notes = unseen_by([model], x)
    with ExitStack() as stack:
        stack.enter_context(seeded(seed))
        subject = stack.enter_context(examined(model, device, prepare))
        if share:
            distributed.join(subject.device)
        else:
            stack.enter_context(distributed.alone())
        stream, shape = open_stream(x, y, threat, [subject])
        if class_names is not None and len(class_names) != subject.num_classes:
            raise ValueError(f"there are {len(class_names)} classes, but the model has {subject.num_classes} outputs")
        suite = create_suite(specs, threat, subject.num_classes, shape, seed)
        plan = _Plan(subject, threat, suite, curve_radii(curve, threat), batch_size, seed, keep_adversarial)
        slow = "standard" in suite.name
        most = 2 * batch_size if slow else max(batch_size, min(_CHUNK_SAMPLES, _CHUNK_VALUES // math.prod(shape)))
        setup = {
            "suite": suite.name,
            "standard": suite.standard,
            "eps": threat.eps,
            "norm": threat.norm,
            "bounds": [
                np.array(bound, dtype=str if np.isinf(bound).any() else None).tolist() for bound in threat.bounds
            ],
            "sample_shape": list(shape),
            "seed": seed,
            "chunk_size": chunk_size or most,
            "prepare": prepare,
            "weights_fingerprint": fingerprint(subject.model),
            "code_fingerprint": code_fingerprint(subject.model, shape, threat.bounds),
        }
        key = json.dumps([setup, plan.radii, keep_adversarial, package_versions()])
        setup["witness"] = witness(subject.model, shape, threat.bounds)
        hidden = True if distributed.rank() else (None if not slow else False) if progress is None else not progress
        outcomes, data, offset = [], DataFingerprint(), 0
        with tqdm(total=stream.length, unit="sample", desc=suite.name, disable=hidden) as bar:
            for number, (inputs, labels) in enumerate(checked_chunks(stream, chunk_size or most, threat, subject)):
                data.update(inputs, labels)
                if number % distributed.world_size() == distributed.rank():
                    name = hashlib.sha256(f"{key}{data}".encode()).hexdigest()[:32]
                    path = None if state is None else Path(state) / f"{name}.pt"
                    outcome = path and _resume(plan, path, inputs, labels)
                    if not outcome:
                        outcome = _attack_within_memory(plan, inputs, labels, offset, bar)
                        if path:
                            store.write_state(path, outcome | {"answers": _answers(plan, inputs, labels)})
                    outcomes.append(outcome)
                offset += len(inputs)
                bar.update(len(inputs))
        shares = distributed.gather(((str(data), setup["weights_fingerprint"], suite.name, threat.eps), outcomes))
    if len({task for task, _ in shares}) > 1:
        raise ValueError("the ranks were given different data, models or attacks, so they cannot share the work")
    setup |= {
        "batch_size": plan.batch_size,
        "device": hardware.describe(subject.device).name,
        "data_fingerprint": str(data),
        "versions": package_versions(),
    }
    outcomes = sorted(chain.from_iterable(part for _, part in shares), key=lambda outcome: outcome["offset"])
    described = chain.from_iterable(outcome["attack_settings"].items() for outcome in outcomes)
    setup["attack_settings"] = {name: settings for name, settings in described if settings}
    names = [str(name) for name in (range(subject.num_classes) if class_names is None else class_names)]
    report = _add_up(outcomes, plan, setup, names, as_numpy=isinstance(x, np.ndarray))
    report.warnings += [*notes, *doubts(report, threat)]
    if plan.batch_size < batch_size:
        report.warnings.append(f"memory ran out, so the batch size was lowered to {plan.batch_size}")
    return report


def _add_up(
    outcomes: Sequence[Outcome], plan: _Plan, setup: dict[str, Any], names: list[str], as_numpy: bool
) -> Report:
    def joined(key: str) -> Any:
        tensor = torch.cat([outcome[key] for outcome in outcomes])
        return tensor.numpy() if as_numpy else tensor

    tallies: dict[str, Tally] = {}
    for record in chain.from_iterable(outcome["tallies"] for outcome in outcomes):
        tally = tallies.setdefault(record["name"], Tally(record["name"], record["survivors_only"]))
        for key in record.keys() - {"name", "survivors_only"}:
            setattr(tally, key, getattr(tally, key) + record[key])
    count = sum(len(outcome["labels"]) for outcome in outcomes)
    warnings = [*plan.suite.warnings, *chain.from_iterable(outcome["warnings"] for outcome in outcomes)]
    warnings += [
        f"{tally.name} returned {tally.rejected} examples over budget or out of range, which count as failures"
        for tally in tallies.values()
        if tally.rejected
    ]
    if "square" in tallies and tallies["square"].newly_broken > 0.002 * count and "standard" in plan.suite.name:
        warnings.append(
            "Square broke samples that the gradient attacks left, a sign of masked gradients; run the fast suite too"
        )
    standing = np.sum([outcome["curve"] for outcome in outcomes], axis=0)
    return Report(
        labels=joined("labels"),
        correct=joined("correct"),
        robust=joined("robust"),
        adversarial=joined("adversarial") if plan.keep_adversarial else None,
        class_names=names,
        attacks=list(tallies.values()),
        curve=[(radius, float(total) / count) for radius, total in zip(plan.radii, standing, strict=True)],
        warnings=list(dict.fromkeys(warnings)),
        examples=list(chain.from_iterable(outcome["examples"] for outcome in outcomes))[:GALLERY_SIZE],
        seconds=sum(outcome["seconds"] for outcome in outcomes),
        setup=setup,
    )
