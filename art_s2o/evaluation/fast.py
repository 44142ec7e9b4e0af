"""The ``fast`` suite: the search, the checks on it, and the stronger attacks that a failed check calls for."""

from art_s2o.adapters import autoattack
from art_s2o.attacks.descent import Gradient, input_gradient
from art_s2o.evaluation import masking
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.margin_search import MarginSearch
from art_s2o.evaluation.surrogates import averaged, estimated, see_through
from art_s2o.network import Forward, mean_logits

RANDOM_DRAWS = 20
SMOOTHING_DRAWS = 8
ESTIMATE_PAIRS = 64


def _search(arena: Arena, name: str, model: Forward, gradient: Gradient, submit_closest: bool) -> MarginSearch:
    with arena.stage(name):
        search = MarginSearch(arena, model, gradient)
        search.run()
        if submit_closest:  # the real model, or another draw of a random one, may fall where the search saw none
            for batch in arena.batches(arena.survivors()):
                arena.submit(batch, search.closest[batch])
    return search


def run_fast(arena: Arena) -> None:
    subject = arena.subject
    model = subject.quick
    gradient: Gradient = input_gradient
    if finding := masking.probabilities(arena):
        model = subject.counted(see_through(subject.model, straight=False))
        arena.warnings.append(f"{finding}; escalated to attacks on the logits behind them")
    if random := masking.randomness(arena):
        gradient = averaged(RANDOM_DRAWS)
        arena.warnings.append(
            f"{random}; escalated to gradients averaged over {RANDOM_DRAWS} draws (EOT). "
            "A sample counts as broken once any checked draw is wrong"
        )
    search = _search(arena, "margin search", model, gradient, bool(random))
    if (unsaturated := mean_logits(subject.model)) is not None:
        _search(arena, "mean-logit search", subject.counted(unsaturated), gradient, True)
    findings = []
    with arena.stage("masking checks"):
        findings.append(masking.zero_gradients(arena, model))
        if arena.robust.any():
            findings.append(masking.unbounded_fails(search))
        if arena.robust.any() and not random:
            findings.append(masking.gradient_free_wins(search))
    if any(findings):
        used = _escalate(arena, model, gradient, bool(random))
        arena.warnings.append(f"masked gradients: {', '.join(filter(None, findings))}; escalated to {', '.join(used)}")


def _escalate(arena: Arena, model: Forward, gradient: Gradient, random: bool) -> list[str]:
    subject, threat = arena.subject, arena.threat
    straight = subject.counted(see_through(subject.model, straight=True))
    used = ["straight-through gradients (BPDA)", "smoothed gradients"]
    _search(arena, "straight-through search", straight, gradient, random)
    _search(arena, "smoothed search", straight, averaged(SMOOTHING_DRAWS, threat), random)
    if autoattack.obstacle("square", subject.num_classes, tuple(arena.x.shape[1:]), threat):
        _search(arena, "gradient-free search", model, estimated(ESTIMATE_PAIRS, threat, arena.batch_size), random)
        return [*used, "a gradient-free search (SPSA)"]
    square = autoattack.Part("square", threat, subject.num_classes, arena.seed)
    arena.run("square", square, survivors_only=True, model=model)
    return [*used, "the full Square attack"]
