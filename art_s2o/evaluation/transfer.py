"""Black-box transfer: examples made on one model, scored on others."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from art_s2o.adapters.classifier import Model, bounds_of
from art_s2o.attacks.gradient import within
from art_s2o.data.samples import Data
from art_s2o.evaluation.inputs import checked_chunks, open_stream, unseen_by
from art_s2o.evaluation.subject import Subject, examined
from art_s2o.evaluation.suites import create_attack
from art_s2o.evaluation.transfer_table import TransferTable
from art_s2o.evaluation.verdict import Verdict, verify
from art_s2o.support.hardware import DeviceLike
from art_s2o.support.randomness import seeded
from art_s2o.threat import Bounds, Eps, NormLike, ThreatModel


def _judge(threat: ThreatModel, x: Tensor, y: Tensor, subjects: Sequence[Subject], examples: Tensor) -> Verdict:
    """With a row for each subject, on the CPU."""
    verdicts = [verify(s.logits, threat, x.to(s.device), y.to(s.device), examples) for s in subjects]
    return Verdict(*(torch.stack([row.cpu() for row in rows]) for rows in zip(*verdicts, strict=True)))


def transfer(
    sources: Mapping[str, Model],
    x: Data,
    y: ArrayLike | None = None,
    *,
    targets: Mapping[str, Model] | None = None,
    eps: Eps,
    norm: NormLike = "Linf",
    bounds: Bounds | None = None,
    mask: ArrayLike | None = None,
    attack: object = "pgd-20",
    batch_size: int = 256,
    device: DeviceLike = None,
    seed: int = 0,
) -> TransferTable:
    """Black-box transfer: attack each source, and give each target's accuracy and transfer rate on those examples.

    Args:
        sources: The models that the examples are made on, by name.
        targets: The models that are scored; the sources if not given.
        attack: One attack, by name or as an object. All other arguments are those of :func:`evaluate`.
    """
    targets = sources if targets is None else targets
    if not (isinstance(sources, Mapping) and isinstance(targets, Mapping) and sources and targets):
        raise ValueError("sources and targets must map names to models, such as {'pgd': model}")
    threat = ThreatModel(eps, norm, bounds_of(next(iter(sources.values())), bounds), mask)
    x = unseen_by(targets.values(), x)[0]
    with ExitStack() as stack:
        stack.enter_context(seeded(seed))
        makers, takers = (
            [stack.enter_context(examined(m, device)) for m in group.values()] for group in (sources, targets)
        )
        stream, shape = open_stream(x, y, threat, makers + takers)
        if len({subject.num_classes for subject in makers + takers}) > 1:
            raise ValueError("the models have different numbers of outputs")
        name, run = create_attack(attack, threat, makers[0].num_classes, shape, seed)
        count, rejected, clean = 0, 0, torch.zeros(len(takers))
        held, eligible, carried = torch.zeros(3, len(makers), len(takers))
        for inputs, labels in checked_chunks(stream, batch_size, threat, makers[0]):
            own_threat = threat.at(slice(count, count + len(inputs)), inputs)
            judge = partial(_judge, own_threat, inputs, labels)
            before = ~judge(takers, inputs).fooled
            count, clean = count + len(inputs), clean + before.sum(1)
            for row, maker in enumerate(makers):
                examples = within(run, own_threat)(maker.quick, inputs.to(maker.device), labels.to(maker.device))
                after, own = judge(takers, examples), judge([maker], examples)
                fooled = before & ~judge([maker], inputs).fooled & own.fooled
                rejected += int((~own.allowed).sum())
                held[row] += (before & ~after.fooled).sum(1)
                eligible[row] += fooled.sum(1)
                carried[row] += (fooled & after.fooled).sum(1)

    def named(table: torch.Tensor) -> dict[str, Any]:
        rows = [[None if math.isnan(value) else value for value in row] for row in table.tolist()]
        return {source: dict(zip(targets, row, strict=True)) for source, row in zip(sources, rows, strict=True)}

    unattacked = dict(zip(targets, (clean.double() / count).tolist(), strict=True))
    return TransferTable(name, unattacked, named(held.double() / count), named(carried.double() / eligible), rejected)
