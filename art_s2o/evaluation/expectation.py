"""A model whose answers are random is attacked in the mean of its draws, and scored by its expected accuracy."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from art_s2o.attacks.descent import descend
from art_s2o.attacks.losses import Loss, cross_entropy, pair_margin
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.gradients import averaged
from art_s2o.evaluation.margin_search import FULL, MOMENTUM, Ladder, cosine
from art_s2o.network import Forward

DRAWS_TO_SCORE = 100
_THOROUGH, _BRIEF = (20, 10, 3), (5, 4, 1)  # steps, draws in each, and targets


def _scaled_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """It does not saturate, whatever the logits' scale."""
    return cross_entropy(logits * (3 / logits.detach().std(1, keepdim=True).clamp_min(1e-20)).clamp_max(1), y)


def attack_random(arena: Arena, guides: Mapping[str, Forward], ladder: Ladder) -> None:
    """Expectation over transformation (Athalye et al., 2018), on cross-entropy and then on the likeliest margins."""
    steps, draws, targets = _THOROUGH if ladder is FULL else _BRIEF
    for name, model in guides.items():
        run = partial(descend, model, momentum=MOMENTUM, gradient=averaged(draws))
        with arena.stage(name):
            for rank in range(min(targets + 1, arena.subject.num_classes)):
                for batch in arena.batches(arena.open_samples()):
                    ball, y = arena.ball(batch), arena.y[batch]
                    loss: Loss = _scaled_cross_entropy
                    target = y
                    if rank:
                        with torch.no_grad():
                            logits = torch.stack([model(arena.adversarial[batch]).float() for _ in range(draws)]).mean(
                                0
                            )
                        rival = logits.scatter(1, y[:, None], -torch.inf).topk(rank).indices[:, -1]
                        loss, target = pair_margin, torch.stack([y, rival], 1)
                    arena.submit(batch, run(loss, target, ball, ball.centre, cosine(steps, ball.norm.first_step / 2)))


def score_afresh(arena: Arena) -> Tensor:
    """Each sample's chances, clean and at its worst point, on draws that had no part in choosing that point."""
    everyone = torch.arange(len(arena.x), device=arena.x.device)
    clean, worst = (arena.chances_at(everyone, points, DRAWS_TO_SCORE) for points in (arena.x, arena.adversarial))
    worst = torch.where((arena.x == arena.adversarial).flatten(1).all(1), clean, worst)
    arena.correct = clean > 0.5
    arena.robust = arena.correct & (worst > 0.5)
    return torch.stack([clean, worst], 1)
