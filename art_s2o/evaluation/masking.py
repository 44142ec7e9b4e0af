"""Signs that a model hides its gradient. Each check gives its finding in words, or nothing."""

import math

import torch
from torch import Tensor

from art_s2o.attacks.descent import Best, descend, input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.margin_search import MarginSearch, cosine
from art_s2o.evaluation.surrogates import are_probabilities, estimated
from art_s2o.network import Forward

PROBES = 12


def probabilities(arena: Arena) -> str | None:
    return "the model returns probabilities in place of logits" if are_probabilities(arena.clean_logits) else None


def randomness(arena: Arena) -> str | None:
    x = arena.x[: min(PROBES, arena.batch_size)]
    first, *others = (arena.subject.logits(x) for _ in range(4))
    same = all(torch.allclose(first, other, rtol=1e-4, atol=1e-5, equal_nan=True) for other in others)
    return None if same else "the model's output is random"


def dead_gradients(arena: Arena, model: Forward) -> Tensor:
    """The survivors at which the gradient is zero or not finite."""
    dead = [arena.y[:0]]
    for batch in arena.batches(arena.survivors()):
        gradient = input_gradient(model, margin, arena.inputs(batch), arena.y[batch])[0].flatten(1)
        dead.append(batch[~(gradient.any(1) & gradient.isfinite().all(1))])
    return torch.cat(dead)


def zero_gradients(arena: Arena, model: Forward) -> str | None:
    return "gradients are zero or not finite" if len(dead_gradients(arena, model)) else None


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
        arena.threat.around(x),
        x,
        cosine(4, 1.0),
        momentum=1.0,
        gradient=gradient,
        observe=best,
    )
    arena.submit(probes, best.x)
    clean, reached = margin(search.logits[probes], y), search.closest_margin[probes]
    # On a sound model in many dimensions, these few queries take a small part of what gradients take.
    ahead = best.value - clean > 1.1 * (reached - clean) + 1e-4 * clean.abs()
    if ahead.float().mean() >= 0.25 or not arena.robust[probes].all():
        return "a gradient-free attack beats the gradient attacks"
    return None


def unbounded_fails(search: MarginSearch) -> str | None:
    arena, probes = search.arena, _probes(search)
    x, y, threat = arena.inputs(probes), arena.y[probes], arena.threat
    span = threat.extent[1] - threat.extent[0]
    span = span if math.isfinite(span) else 10 * (float(arena.x.max() - arena.x.min()) + threat.eps)
    ball = threat.around(x, span * threat.norm.diagonal(x) / threat.eps)
    best = Best(x, lambda logits: margin(logits, y))
    sizes = [0.02, 0.04, 0.08, 0.1, 0.2, 0.3, 0.3, 0.2, 0.1, 0.1, 0.05, 0.05]
    descend(search.model, margin, y, ball, x, sizes, momentum=0.5, gradient=search.gradient, observe=best)
    return "an unbounded attack fails" if (best.value < 0).float().mean() > 0.25 else None
