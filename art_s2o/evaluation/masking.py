"""Signs that a model hides its gradient. Each check gives its finding in words, or nothing."""

from contextlib import suppress

import torch
from torch import Tensor

from art_s2o.attacks.descent import Best, descend
from art_s2o.attacks.losses import margin
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.gradients import estimated, hazy
from art_s2o.evaluation.inside import Inside, are_probabilities
from art_s2o.evaluation.margin_search import MarginSearch, cosine
from art_s2o.evaluation.verdict import predict
from art_s2o.network import fed

PROBES = 12


def is_random(arena: Arena) -> bool:
    """Whether the answers differ between passes, or the logits behind a hard label do."""
    subject, x = arena.subject, arena.x[: min(4 * PROBES, arena.batch_size)]
    passes = [[arena.clean_logits[: len(x)], subject.logits(x), subject.logits(x)]]
    if are_probabilities(arena.clean_logits):
        with torch.no_grad(), suppress(RuntimeError, TypeError):
            passes.append([Inside(subject.model, x, subject.num_classes).logits for _ in range(2)])
    rounding = max(1e-4, 4 * torch.finfo(fed(subject.model, x).dtype).eps)  # other batch sizes round otherwise
    return any(
        not torch.allclose(
            first, other, rtol=0, atol=rounding * float(first.nan_to_num(0, 0, 0).abs().max()), equal_nan=True
        )
        for first, *others in passes
        for other in others
    )


def _probes(search: MarginSearch) -> Tensor:
    """Survivors from the nearly broken to the safest."""
    survivors = search.arena.survivors()
    ranked = survivors[search.closest_margin[survivors].argsort(descending=True)]
    count = min(PROBES, len(ranked), search.arena.batch_size)
    return ranked[(torch.linspace(0, 1, count).square() * (len(ranked) - count)).long() + torch.arange(count)]


def gradient_free_wins(search: MarginSearch) -> str | None:
    arena, probes = search.arena, _probes(search)
    x, y = arena.inputs(probes), arena.y[probes]
    best = Best(x, lambda logits: margin(logits, y))
    gradient = estimated(12, arena.threat, arena.batch_size)
    descend(
        search.model,
        margin,
        y,
        arena.ball(probes),
        x,
        cosine(4, 1.0),
        momentum=1.0,
        gradient=gradient,
        observe=best,
    )
    arena.submit(probes, best.x)
    clean, reached = margin(search.logits[probes], y), search.closest_margin[probes]
    # On a sound model in many dimensions, these few queries take a small part of what gradients take.
    ahead = best.value - clean > 1.1 * (reached - clean) + 0.05 * clean.abs()
    if ahead.float().mean() >= 0.25 or not arena.robust[probes].all():
        return "a gradient-free attack beats the gradient attacks"
    return None


def unbounded_fails(search: MarginSearch) -> str | None:
    arena, probes = search.arena, _probes(search)
    x, y = arena.inputs(probes), arena.y[probes]
    ball = arena.threat.anywhere(x, arena.x)
    held = torch.ones_like(y, dtype=torch.bool)
    sizes = [0.02, 0.04, 0.08, 0.1, 0.2, 0.3, 0.3, 0.2, 0.1, 0.1, 0.05, 0.05]
    for gradient in (search.gradient, hazy(search.gradient, search.low, search.high, [0.5] * len(sizes))):
        last = descend(search.model, margin, y, ball, x, sizes, momentum=0.5, gradient=gradient)
        held &= predict(arena.subject.logits(last)) == y
        if held.float().mean() <= 0.25:
            return None
    return "an unbounded attack fails"


def misleads(search: MarginSearch) -> str | None:
    """The guide is fooled by examples that the model withstands, so the search saw another model."""
    arena = search.arena
    fooled = int((search.closest_margin[arena.robust] > 0).sum())
    return (
        "examples that fool the network inside do not fool the model" if fooled > max(2, 0.1 * len(arena.x)) else None
    )


def failed_checks(search: MarginSearch) -> list[str]:
    checks = (unbounded_fails, gradient_free_wins, misleads)
    return [finding for check in checks if search.arena.robust.any() and (finding := check(search))]
