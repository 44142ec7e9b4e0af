"""Checking attacks that the user named, by a short search of our own on a few of the samples that they left."""

from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.fast import run_fast, search_all
from art_s2o.evaluation.margin_search import brief

_PROBES = 24
_LADDER = brief(10, 3)


def audit(arena: Arena) -> None:
    """The attacks' own figure stays as it is. It is unreliable if they miss much that is easily found."""
    if not len(survivors := arena.survivors()) or not arena.threat.eps:
        return
    trial = arena.trial(survivors[:: -(-len(survivors) // _PROBES)])
    standing = int(trial.robust.sum())
    search_all(trial, _LADDER)
    if trial.findings and trial.robust.any():
        run_fast(trial)
    signs = list(dict.fromkeys(trial.findings))
    missed = standing - int(trial.robust.sum())
    overstated = missed / len(trial.x) * len(survivors) / len(arena.x)
    arena.warnings += [f"{sign}, so this figure may be too high; the fast suite copes" for sign in signs]
    arena.doubts += trial.doubts
    if missed > 1 and (
        overstated > 0.05 if signs or trial.chances is not None else overstated > 0.1 and 2 * missed > standing
    ):
        arena.doubts.append(
            f"a short search broke {missed} of {standing} samples that these attacks left; use the fast suite"
        )
