"""Running a suite on one chunk of samples, within memory and resumably."""

import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.curve import trace_curve
from art_s2o.evaluation.expectation import score_afresh
from art_s2o.evaluation.fast import run_fast
from art_s2o.evaluation.gallery import pick_examples
from art_s2o.evaluation.masking import is_random
from art_s2o.evaluation.subject import Subject
from art_s2o.evaluation.suites import Suite
from art_s2o.network import logits_of
from art_s2o.network.fingerprints import agree
from art_s2o.support import hardware, store
from art_s2o.support.randomness import seeded
from art_s2o.threat import ThreatModel

_GALLERY_FROM = 4000

Outcome = store.State  # what is found on one chunk, as it is saved


@dataclass
class Plan:
    subject: Subject
    threat: ThreatModel
    suite: Suite
    radii: list[float]
    batch_size: int
    seed: int
    keep_adversarial: bool


def _attack_chunk(plan: Plan, x: Tensor, y: Tensor, offset: int, bar: tqdm) -> Outcome:
    start = time.perf_counter()
    arena = Arena(plan.subject, x, y, plan.threat, plan.batch_size, plan.seed)
    if arena.clean_logits.isnan().any():
        arena.warnings.append("the model returns NaN for some clean samples, which count as wrong")
    if is_random(arena):
        arena.take_as_random()
        arena.warnings.append(
            "the model's output is random, so accuracies are means over fresh draws; the attacks follow that mean"
        )
    for number, stage in enumerate(plan.suite.stages if plan.threat.eps else []):
        with seeded(plan.seed, offset, number):
            stage(arena)
        bar.set_postfix(done=next(reversed(arena.tallies), ""), standing=f"{int(arena.robust.sum())}/{len(x)}")
    with seeded(plan.seed, offset):
        standing = trace_curve(arena, plan.radii, run_fast in plan.suite.stages) if plan.radii else {}
        chances = None if arena.chances is None else score_afresh(arena).cpu()
    return {
        "offset": offset,
        "labels": y.cpu(),
        "correct": arena.correct.cpu(),
        "robust": arena.robust.cpu(),
        "chances": chances,
        "doubts": arena.doubts,
        "attack_settings": plan.suite.settings,
        "adversarial": arena.adversarial.cpu() if plan.keep_adversarial else None,
        "tallies": [asdict(tally) for tally in arena.tallies.values()],
        "warnings": arena.warnings,
        "standing": {radius: int(stands.sum()) for radius, stands in standing.items()},
        "examples": pick_examples(arena, offset) if offset < _GALLERY_FROM else [],
        "seconds": time.perf_counter() - start,
    }


def _attack_within_memory(plan: Plan, x: Tensor, y: Tensor, offset: int, bar: tqdm) -> Outcome:
    while True:
        try:
            with seeded(plan.seed, offset):
                return _attack_chunk(plan, x, y, offset, bar)
        except (RuntimeError, MemoryError) as error:
            if not hardware.out_of_memory(error) or plan.batch_size == 1:
                raise
        plan.batch_size //= 2
        torch.cuda.empty_cache()


def _answers(plan: Plan, x: Tensor, y: Tensor) -> list[Tensor]:
    """The true logit of every sample, and on a few the logits and gradients within the ball, where a defence shows."""
    few, subject = min(8, plan.batch_size), plan.subject
    with seeded(0):
        clean = torch.cat([subject.logits(part) for part in x.split(plan.batch_size)]).gather(1, y[:, None])
        point = plan.threat.at(slice(few), x).around(x[:few].cpu()).sample().to(x.device)
        gradient, logits = input_gradient(partial(logits_of, subject.model), margin, point, y[:few])
    return [clean.cpu(), logits.cpu(), gradient.flatten(1).norm(dim=1).cpu()]


def outcome_of(plan: Plan, x: Tensor, y: Tensor, offset: int, bar: tqdm, path: Path | None) -> Outcome:
    """That which is saved at ``path``, if the model still answers as it did. Else the chunk is attacked and saved."""
    whole, plan = plan, replace(plan, threat=plan.threat.at(slice(offset, offset + len(x)), x))
    saved = path and store.read_spare(path)
    if saved and all(map(agree, _answers(plan, x, y), saved["answers"])):
        return saved
    outcome = _attack_within_memory(plan, x, y, offset, bar)
    whole.batch_size = plan.batch_size
    if path:
        store.write_state(path, outcome | {"answers": _answers(plan, x, y)})
    return outcome
