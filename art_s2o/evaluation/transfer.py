"""Black-box transfer: examples made on one model, scored on others."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from art_s2o.adapters.classifier import bounds_of
from art_s2o.evaluation.arena import predict
from art_s2o.evaluation.evaluate import checked_chunks, open_stream, unseen_by
from art_s2o.evaluation.subject import examined
from art_s2o.evaluation.suites import create_attack
from art_s2o.evaluation.transfer_table import TransferTable
from art_s2o.randomness import seeded
from art_s2o.threat import ThreatModel, per_sample


def transfer(
    sources: Mapping[str, Any],
    x: Any,
    y: Any = None,
    *,
    targets: Mapping[str, Any] | None = None,
    eps: float | str,
    norm: Any = "Linf",
    bounds: Any = None,
    attack: Any = "pgd-20",
    batch_size: int = 256,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> TransferTable:
    """Attack each of ``sources``, by name, and score each of ``targets``, which are the sources if not given."""
    targets = sources if targets is None else targets
    if not (isinstance(sources, Mapping) and isinstance(targets, Mapping) and sources and targets):
        raise ValueError("sources and targets must map names to models, such as {'pgd': model}")
    threat = ThreatModel(eps, norm, bounds_of(next(iter(sources.values())), bounds))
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

            def right(subject: Any, points: torch.Tensor, labels: torch.Tensor = labels) -> torch.Tensor:
                return predict(subject.logits(points.to(subject.device))).cpu() == labels.cpu()

            before = torch.stack([right(taker, inputs) for taker in takers])
            count, clean = count + len(inputs), clean + before.sum(1)
            for row, maker in enumerate(makers):
                examples = run(maker.quick, inputs.to(maker.device), labels.to(maker.device)).detach().to(inputs)
                allowed = threat.allows(inputs, examples)
                examples, rejected = (
                    torch.where(per_sample(allowed, inputs), examples, inputs),
                    rejected + int((~allowed).sum()),
                )
                after = torch.stack([right(taker, examples) for taker in takers])
                fooled = before & right(maker, inputs) & ~right(maker, examples)
                held[row] += (before & after).sum(1)
                eligible[row] += fooled.sum(1)
                carried[row] += (fooled & ~after).sum(1)

    def named(table: torch.Tensor) -> dict[str, Any]:
        rows = [[None if math.isnan(value) else value for value in row] for row in table.tolist()]
        return {source: dict(zip(targets, row, strict=True)) for source, row in zip(sources, rows, strict=True)}

    clean_accuracy = dict(zip(targets, (clean.double() / count).tolist(), strict=True))
    return TransferTable(
        name, clean_accuracy, named(held.double() / count), named(carried.double() / eligible), rejected
    )
