"""The inner attack of training: the frozen model on its fast path, and the threat model at its present size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.attacks import Attack, descent
from art_s2o.attacks.losses import Loss, cross_entropy
from art_s2o.network import Prepared, autocast
from art_s2o.settings import Training
from art_s2o.threat import Ball, ThreatModel
from art_s2o.training import cpu
from art_s2o.training.compiling import Compiled


class Adversary:
    """What an objective makes its examples with. Use it inside ``frozen(model)``."""

    def __init__(self, threat: ThreatModel, settings: Training, attack: Attack | None, num_classes: int) -> None:
        self.threat, self.attack, self.num_classes = threat, attack, num_classes
        self.steps = settings.max_iter
        self.step_share = settings.eps_step / threat.eps if settings.eps_step and threat.eps else None
        self.scale = 1.0
        self._compile = bool(settings.compile)
        self._step = Compiled(descent.step, _same_step, "attack step") if self._compile else descent.step
        self._settings = settings
        self._gradient: descent.Gradient = descent.input_gradient
        self.bfloat16 = False
        self.model: Prepared

    def prepare(self, model: nn.Module, x: Tensor, y: Tensor, keep_precision: bool = False) -> None:
        """Probe the shortcuts on the present weights. Compiled code fuses BatchNorm itself, and is kept."""
        shortcuts = self._settings.shortcuts
        if not (self._compile and hasattr(self, "model")):
            self.model = Prepared(model, x, channels_last=shortcuts, fold=shortcuts and not self._compile)
        if x.device.type != "cpu" or self._compile or not shortcuts:
            return
        activation = cpu.largest_activation(self.model, x)
        self._gradient = cpu.in_pieces(activation)
        if not keep_precision:
            grouped = any(getattr(m, "groups", 1) != 1 for m in model.modules())  # these are slower in bfloat16
            wanted = self._settings.attack_amp and not grouped
            self.bfloat16 = wanted and cpu.suits_bfloat16(self.model, activation, self.threat, x, y)

    def ball(self, x: Tensor, scale: float = 1.0) -> Ball:
        return self.threat.around(x, scale * self.scale)

    def sizes(self, steps: int, default: float | None = None) -> list[float]:
        return [self.step_share or default or descent.default_step(steps)] * steps

    def ascend(self, loss: Loss, target: Tensor, ball: Ball, start: Tensor, sizes: Sequence[float]) -> Tensor:
        with autocast(start.device, self.bfloat16):
            return descent.descend(
                self.model, loss, target, ball, start, sizes, gradient=self._gradient, take_step=self._step
            )

    def perturb(self, x: Tensor, y: Tensor, *, start: Tensor | None = None) -> Tensor:
        """The attack that the user passed, kept within the threat model; else PGD on cross-entropy."""
        ball = self.ball(x)
        if self.attack is not None:
            return self.model.arrange(ball.project(self.attack(self.model, x, y).detach()))
        return self.ascend(cross_entropy, y, ball, ball.sample() if start is None else start, self.sizes(self.steps))

    def nudge(self, x: Tensor) -> Tensor:
        """The start of TRADES and MART: ``x`` plus faint noise, because the KL term has no gradient at ``x``."""
        ball = self.ball(x)
        noise = torch.randn_like(x)
        if ball.norm == "L2":
            noise = ball.direction(noise)
        return ball.project(x + noise * (ball.radius / 32))


def _same_step(args: Sequence[Any], compiled: Sequence[Tensor], plain: Sequence[Tensor]) -> bool:
    """The logits match and both steps go the same way, allowing for bfloat16 tipping the sign of small gradients."""
    start = args[4]
    move, plain_move = (compiled[0] - start).flatten(), (plain[0] - start).flatten()
    same_way = move @ plain_move >= 0.7 * plain_move @ plain_move
    return bool(same_way and (compiled[2] - plain[2]).norm() <= 0.05 * plain[2].norm())
