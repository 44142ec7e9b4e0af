"""The ``fast`` suite: the search, the checks on it, and the stronger attacks that a failed check calls for."""

from art_s2o.adapters import autoattack
from art_s2o.attacks.descent import Gradient, input_gradient
from art_s2o.evaluation import guides, masking
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.expectation import attack_random
from art_s2o.evaluation.gradients import averaged, estimated
from art_s2o.evaluation.margin_search import FULL, Ladder, MarginSearch, brief
from art_s2o.network import Forward

SMOOTHING_DRAWS = 8
ESTIMATE_PAIRS = 64
_SHORT = brief(15, 9)


def _search(
    arena: Arena, name: str, model: Forward, ladder: Ladder, gradient: Gradient = input_gradient
) -> MarginSearch:
    with arena.stage(name):
        search = MarginSearch(arena, model, gradient, ladder)
        search.run()
        if name != guides.OWN:  # the real model may fall where its stand-in did not
            for batch in arena.batches(arena.survivors()):
                arena.submit(batch, search.closest[batch])
    return search


def search_all(arena: Arena, ladder: Ladder) -> list[MarginSearch]:
    """Search by each guide that the model needs. All but the first get the whole ladder only if a short one gains."""
    with arena.stage("masking checks"):
        found = guides.guides_of(arena)
    if arena.chances is not None:
        attack_random(arena, found, ladder)
        return []
    searches = list[MarginSearch]()
    for name, guide in found.items():
        if not (standing := int(arena.robust.sum())):
            break
        search = _search(arena, name, guide, _SHORT if searches and ladder is FULL else ladder)
        gained = searches and ladder is FULL and arena.robust.sum() < standing
        searches.append(_search(arena, name, guide, FULL) if gained else search)
    return searches


def _without_gradients(arena: Arena) -> None:
    threat, subject = arena.threat, arena.subject
    if autoattack.obstacle("square", subject.num_classes, tuple(arena.x.shape[1:]), threat):
        _search(
            arena, "gradient-free search", subject.quick, _SHORT, estimated(ESTIMATE_PAIRS, threat, arena.batch_size)
        )
    else:
        arena.run("square", autoattack.Part("square", threat, subject.num_classes, arena.seed), survivors_only=True)


def _failures(arena: Arena, searches: list[MarginSearch]) -> list[str]:
    """Nothing if any one of the searches passes every check."""
    failures = [] if searches or not arena.robust.any() else ["no part of the model passes a gradient"]
    with arena.stage("masking checks"):
        for search in searches:
            if not (failed := masking.failed_checks(search)):
                return []
            failures = failures or failed
    return failures


def _escalate(arena: Arena, done: list[MarginSearch]) -> None:
    subject, threat, straight = arena.subject, arena.threat, guides.through(arena, straight=True)
    searches, model = [], done[0].model if done else subject.quick
    if guides.usable(straight, *guides.probe_points(arena)):
        model = straight
        searches += [] if guides.STRAIGHT in arena.tallies else [_search(arena, guides.STRAIGHT, straight, FULL)]
    if done or searches:
        searches.append(_search(arena, "smoothed search", model, _SHORT, averaged(SMOOTHING_DRAWS, threat)))
    standing = int(arena.robust.sum())
    _without_gradients(arena)
    if arena.robust.any():
        if standing - int(arena.robust.sum()) > max(2, 0.05 * len(arena.x)):
            arena.doubts.append("a gradient-free attack still beats every gradient")
        else:
            arena.doubts += _failures(arena, searches)


def run_fast(arena: Arena) -> None:
    searches = search_all(arena, FULL)
    if arena.chances is None and (failures := _failures(arena, searches)):
        arena.findings += failures
        _escalate(arena, searches)
    elif not arena.guides and arena.robust.any():
        _without_gradients(arena)
        arena.doubts.append("no part of this random model passes a gradient")
    if arena.findings:
        used = ", ".join(name for name in arena.tallies if name not in (guides.OWN, "masking checks"))
        signs = ", ".join(dict.fromkeys(arena.findings))
        arena.warnings.append(f"masked gradients: {signs}" + (f"; escalated to {used}" if used else ""))
