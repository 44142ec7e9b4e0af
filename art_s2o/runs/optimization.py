"""A recipe's optimiser and schedule, both from timm. The schedule is a function of the update count alone."""

import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler, MultiStepLRScheduler, PolyLRScheduler
from torch import nn

from art_s2o.recipes.settings import Recipe
from art_s2o.training.schedule import Scheduler


def create_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    try:
        return create_optimizer_v2(
            model,
            recipe.optimizer,
            lr=recipe.lr,
            weight_decay=recipe.weight_decay,
            momentum=recipe.momentum,
            filter_bias_and_bn=not recipe.decay_norms,
        )
    except (ValueError, AssertionError) as error:
        raise ValueError(f"cannot create the optimizer {recipe.optimizer!r}: {error}") from error


def create_scheduler(optimizer: torch.optim.Optimizer, recipe: Recipe, updates: int) -> Scheduler:
    warmup = int(recipe.warmup * updates)
    shared = {"warmup_t": warmup, "warmup_lr_init": recipe.lr / (warmup + 1), "t_in_epochs": False}
    if recipe.schedule == "cosine":
        return CosineLRScheduler(optimizer, updates - warmup, warmup_prefix=True, **shared)
    if recipe.schedule == "linear":
        return PolyLRScheduler(optimizer, updates - warmup, power=1.0, warmup_prefix=True, **shared)
    cuts = sorted(round(share * updates) + 1 for share in recipe.milestones) if recipe.schedule == "step" else []
    return MultiStepLRScheduler(optimizer, cuts, decay_rate=0.1, warmup_prefix=False, **shared)
