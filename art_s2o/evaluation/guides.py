"""Stand-ins that show an attack its way where the model's own gradient may not. They never give a verdict."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from art_s2o.attacks.descent import input_gradient
from art_s2o.attacks.losses import margin
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.inside import Inside, are_probabilities
from art_s2o.network import Forward, fed, logits_of
from art_s2o.network.prepared import first_line

OWN, BEHIND, STRAIGHT, BARE = "margin search", "mean-logit search", "straight-through search", "bare-network search"
FIRST = "first-answer search"
_PROBES = 6


def _proportional(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of logits have the same margins, up to one factor."""
    first, second = ((z - z.mean(1, keepdim=True)).double().flatten() for z in (first.cpu(), second.cpu()))
    return bool(first @ second >= (1 - 1e-5) * first.norm() * second.norm())


@torch.no_grad()
def findings_in(model: nn.Module, x: Tensor, classes: int) -> dict[str, str]:
    """What stands between the input and the network, or after its logits, by the guide that gets past it."""
    here, there, between = (
        Inside(model, point, classes) for point in (x, x.flip(0).lerp(x, 0.3), x.flip(0).lerp(x, 0.65))
    )
    found = {}
    if are_probabilities(here.output):
        found[BEHIND] = "the model returns probabilities or hard labels in place of logits"
    elif here.has_stairs or not _proportional(here.logits, here.output):
        found[BEHIND] = ""  # as in any ensemble, which is no cause for alarm
    if here.takes_gradients:
        found |= {FIRST: "the model takes gradients in its forward pass", STRAIGHT: ""}
    elif all(look.entries and look.entries[0].shape == here.entries[0].shape for look in (here, there, between)):
        first, second, middle = (look.entries[0] for look in (here, there, between))
        rounding = 4 * torch.finfo(fed(model, x).dtype).eps + 1e-4
        if not ((first + second) / 2 - middle).abs().max() <= rounding * middle.abs().max():
            found[STRAIGHT] = ""
    return found


def through(arena: Arena, straight: bool, first: bool = False) -> Forward:
    subject = arena.subject
    return subject.counted(lambda x: Inside(subject.model, x, subject.num_classes, straight, first).logits)


def _networks_in(module: nn.Module, x: Tensor, y: Tensor, classes: int) -> Iterator[nn.Module]:
    """The outermost parts that take the input as it is, give logits with a gradient, and have no defence in them."""
    for part in (part for part in module.children() if next(part.parameters(), None) is not None):
        try:
            plain = logits_of(part, x).shape == (len(x), classes) and not findings_in(part, x, classes)
        except Exception as error:  # most parts take other input
            plain = not first_line(error)
        yield from [part] if plain and usable(partial(logits_of, part), x, y) else _networks_in(part, x, y, classes)


def _bare(arena: Arena, x: Tensor, y: Tensor) -> Forward | None:
    nets = list(_networks_in(arena.subject.model, x, y, arena.subject.num_classes))
    bare = arena.subject.counted(lambda x: torch.stack([logits_of(net, x) for net in nets]).mean(0))
    # It may lack the wrapper's normalisation, or be another network altogether.
    return bare if nets and (bare(x).argmax(1) == arena.subject.logits(x).argmax(1)).float().mean() > 0.5 else None


def moves(model: Forward, x: Tensor, y: Tensor) -> Tensor:
    """Per sample, whether the gradient is finite and not zero."""
    gradient = input_gradient(model, margin, x, y)[0].flatten(1)
    return gradient.any(1) & gradient.isfinite().all(1)


def _candidates(arena: Arena, x: Tensor, y: Tensor) -> Iterator[tuple[str, Forward | None]]:
    subject = arena.subject
    try:
        found = findings_in(subject.model, x, subject.num_classes)
    except Exception as error:  # the pass itself is sound, so this model cannot be followed
        found = {STRAIGHT: f"its forward pass cannot be followed ({first_line(error)})"}
    if not moves(subject.quick, x, y).any():
        found = {BEHIND: "", STRAIGHT: ""} | found
        found[BEHIND] = found[BEHIND] or "gradients are zero or not finite"
    arena.findings += filter(None, found.values())
    if FIRST in found:
        yield FIRST, through(arena, straight=True, first=True)
    if BEHIND in found:
        yield BEHIND, through(arena, straight=False)
    if STRAIGHT in found:
        yield STRAIGHT, through(arena, straight=True)
    yield OWN, subject.quick
    if STRAIGHT in found:
        yield BARE, _bare(arena, x, y)


def usable(guide: Forward | None, x: Tensor, y: Tensor) -> bool:
    try:
        return guide is not None and bool(moves(guide, x, y).any())
    except Exception as error:  # the model's own code may not bear what Inside does to it
        return not first_line(error)


def probe_points(arena: Arena) -> tuple[Tensor, Tensor]:
    """Points in the ball, since clean inputs may lie on a defence's own grid."""
    rows = (torch.arange(min(_PROBES, max(2, arena.batch_size))) % len(arena.x)).to(arena.x.device)
    return arena.threat.at(rows, arena.x).around(arena.x[rows]).sample(), arena.y[rows]


def guides_of(arena: Arena) -> dict[str, Forward]:
    """Those that this model needs and that have a gradient, by the name of their search. A plain model has one."""
    if arena.guides is None:
        x, y = probe_points(arena)
        arena.guides = {name: guide for name, guide in _candidates(arena, x, y) if guide and usable(guide, x, y)}
    return arena.guides
