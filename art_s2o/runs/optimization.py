"""A recipe's optimiser and schedule, both from timm. The schedule is a function of the update count alone."""

import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler, MultiStepLRScheduler, PolyLRScheduler
from torch import nn

from art_s2o.recipes.settings import Recipe
from art_s2o.training.schedule import Scheduler


def fine_tuning_rate(model: nn.Module) -> float:
    """Before BatchNorm only a weight's direction counts, so a step must be a share of its size, which varies tenfold.

    Any other network, such as a transformer, gets the rate that is usual for those.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return 1e-4
    sizes = [weight.detach().square().mean().sqrt() for weight in model.parameters() if weight.ndim > 1]
    return float(f"{0.032 * torch.stack(sizes).median():.2g}")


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
    shared = {"warmup_t": warmup, "warmup_lr_init": (recipe.lr or 0) / (warmup + 1), "t_in_epochs": False}
    if recipe.schedule == "cosine":
        return CosineLRScheduler(optimizer, updates - warmup, warmup_prefix=True, **shared)
    if recipe.schedule == "linear":
        return PolyLRScheduler(optimizer, updates - warmup, power=1.0, warmup_prefix=True, **shared)
    cuts = sorted(round(share * updates) + 1 for share in recipe.milestones) if recipe.schedule == "step" else []
    return MultiStepLRScheduler(optimizer, cuts, decay_rate=0.1, warmup_prefix=False, **shared)
