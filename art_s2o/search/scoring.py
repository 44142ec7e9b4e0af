"""Judging one candidate with the supernet's weights: BatchNorm recalibration, FSP distance and brief fine-tuning."""

import copy
import math
import warnings
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from art_s2o.attacks import PGD
from art_s2o.data.arrays import as_inputs, hard
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.samples import Samples
from art_s2o.models.robnet import RobNet, Supernet
from art_s2o.network import Prepared, device_of, frozen, split_normalization
from art_s2o.recipes.settings import SearchRecipe
from art_s2o.runs.folder import Run
from art_s2o.runs.optimization import create_optimizer, create_scheduler
from art_s2o.search import space
from art_s2o.support.errors import NonFiniteLoss
from art_s2o.support.randomness import seeded
from art_s2o.training import Loop
from art_s2o.training.monitors import AT_CHANCE, monitors
from art_s2o.training.validation import accuracies


def fsp_matrix(before: Tensor, after: Tensor) -> Tensor:
    """Per sample, the mean over positions of a cell's input channels times its output channels."""
    before = functional.adaptive_avg_pool2d(before, (after.shape[2], after.shape[3]))
    return before.flatten(2) @ after.flatten(2).mT / after[0, 0].numel()


@torch.no_grad()
def fsp_distance(model: nn.Module, x: Tensor, x_adv: Tensor) -> Tensor:
    """Per sample, |G(x) - G(x')|_F^2, averaged over the later half of the cells. The model must be in eval mode."""
    net, mean, std = split_normalization(model)
    assert isinstance(net, RobNet)
    clean, attacked = (pairwise(net.feature_maps((inputs - mean.to(x)) / std.to(x))) for inputs in (x, x_adv))
    distances = [
        (fsp_matrix(*own) - fsp_matrix(*other)).square().sum((1, 2))
        for index, (own, other) in enumerate(zip(clean, attacked, strict=True))
        if index >= len(net.cells) // 2
    ]
    return torch.stack(distances).mean(0)


class Judge:
    """Every candidate meets the same samples and the same random draws, so that only the architecture differs."""

    def __init__(
        self,
        run: Run,
        supernet: Supernet,
        settings: SearchRecipe,
        training: Samples,
        validation: Samples,
        device: torch.device,
    ) -> None:
        self.run, self.supernet, self.settings, self.device = run, supernet, settings, device
        self.training, self.validation, self.threat = training, validation, run.threat

    def _inputs(self, samples: Samples, count: int) -> list[tuple[Tensor, Tensor]]:
        samples = samples.spaced(count)
        parts = torch.arange(len(samples)).tensor_split(max(1, len(samples) // self.settings.batch_size))
        return [(as_inputs(x, self.threat, self.device), hard(y).to(self.device)) for x, y in map(samples.take, parts)]

    def build(self, text: str) -> nn.Module:
        """The candidate with the supernet's weights, and with BatchNorm statistics of its own."""
        run = copy.copy(self.run)
        run.recipe = run.recipe.model_copy(update={"model": text, "model_args": {}})
        model = run.build_model()
        net = split_normalization(model)[0]
        assert isinstance(net, RobNet)
        space.inherit(net, self.supernet)
        batches = self._inputs(self.training, self.settings.recalibration_size)
        torch.optim.swa_utils.update_bn(
            [x.to(memory_format=torch.channels_last) for x, _ in batches], model.to(self.device)
        )
        return model.eval()

    def distance(self, text: str) -> float:
        model, threat = self.build(text), self.threat
        attack = PGD(**threat.arguments, steps=self.settings.validation_steps, seed=0)
        batches = self._inputs(self.training, self.settings.fsp_size)
        with frozen(model), seeded(self.settings.seed):
            quick = Prepared(model, batches[0][0])
            pairs = ((x, attack.run(quick, quick.arrange(x), y)) for x, y in batches)
            return float(torch.cat([fsp_distance(model, *pair) for pair in pairs]).mean())

    def accuracies(self, text: str) -> tuple[float, float]:
        """Clean and robust validation accuracy after fine-tuning; zero for a candidate that diverges."""
        model, settings = self.build(text), self.settings
        brief = {"lr": settings.finetune_lr, "schedule": "linear", "warmup": 0, "compile": False, "average": 0}
        recipe = self.run.recipe.model_copy(update=brief | {"eps_warmup": 0, "alpha_warmup": 0, "awp_warmup": 0})
        samples = self.training.spaced(settings.finetune_size)
        batches = ShuffledBatches(
            samples, self.settings.batch_size, self.threat, device_of(model), crop=recipe.crop, flip=recipe.flip
        )
        optimizer = create_optimizer(model, recipe)
        updates = settings.finetune_epochs * math.ceil((batches.length or 0) / recipe.accumulate)
        loop = Loop(model, optimizer, self.threat, recipe, self.run.data.num_classes)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", AT_CHANCE)  # a poor candidate is a result
                scheduler = create_scheduler(optimizer, recipe, updates)
                loop.fit(
                    batches,
                    settings.finetune_epochs,
                    scheduler=scheduler,
                    monitors=monitors(loop, recipe, None),
                    show_progress=False,
                )
        except NonFiniteLoss:
            return 0.0, 0.0
        return accuracies(model, self.validation, self.threat, settings.validation_steps, settings.batch_size)
