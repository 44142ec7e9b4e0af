"""The inner attack of training: the frozen model on its fast path, and the threat model at its present size."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.attacks import PGD, Attack, descent
from art_s2o.attacks.losses import Loss, cross_entropy
from art_s2o.network import Prepared, device_of
from art_s2o.network.prepared import CHANNELS_LAST, FOLDING
from art_s2o.support import hardware
from art_s2o.threat import Ball, ThreatModel
from art_s2o.training.settings import AttackSettings, ShortcutSettings
from art_s2o.training.shortcuts import cpu, probes
from art_s2o.training.shortcuts.compiling import Compiled
from art_s2o.training.shortcuts.precision import Precision
from art_s2o.training.shortcuts.status import Status, why_not_compiled
from art_s2o.training.shortcuts.survey import Survey


class Adversary:
    """What an objective makes its examples with. Use it inside ``frozen(model)``.

    Attributes:
        threat: That of the present batch: one member of a union, with these samples' masks.
        scale: The present radius, as a multiple of eps.
        splits: Into how many shorter steps each step is divided. It grows when training collapses.
        usual: Whether the present batch has the shape that code is compiled for.
    """

    def __init__(
        self,
        model: nn.Module,
        threat: ThreatModel,
        settings: AttackSettings,
        shortcuts: ShortcutSettings,
        attack: Attack | None,
        num_classes: int,
    ) -> None:
        if attack is not None and type(attack) is not PGD and settings.eps_factor > 1:
            raise ValueError("eps_factor cannot widen an attack that is not ours; leave one of the two out")
        self.threat, self.attack, self.num_classes = threat, attack, num_classes
        self.whole, self.steps = threat, settings.max_iter
        self.step_share = settings.eps_step / threat.eps if settings.eps_step and threat.eps else None
        self.scale, self.splits, self.usual, self._momentum = 1.0, 1, True, 0.0
        self.module, self.settings, self._shortcuts = model, settings, shortcuts.shortcuts
        self._hardware = hardware.describe(device_of(model))
        self._step = Compiled(descent.step, "attack step", why_not_compiled(model, shortcuts), self._hardware.cudnn)
        self._step_probed = False
        self._gradient: descent.Gradient = descent.input_gradient
        self.precision = Precision(shortcuts, device_of(model), self._step.active)
        self.model = Prepared(model, torch.empty(0), channels_last=False, fold=False)

    def take_settings(self) -> None:
        """Keep only the steps of an attack of ours, for a method that has a loss of its own."""
        if type(attack := self.attack) is PGD:
            if attack.restarts > 1 or attack.loss is not cross_entropy:
                raise ValueError(
                    "this method's attack raises its own loss, once; pass an attack without restarts or loss"
                )
            self.steps, self.step_share, self._momentum = attack.steps, attack.step_share, attack.momentum
            self.attack = None

    @property
    def bfloat16(self) -> bool:
        return self.precision.attack_off is None

    def prepare(self, x: Tensor, y: Tensor, survey: Survey, keep_precision: bool = False) -> None:
        """Probe the shortcuts on the present weights."""
        if isinstance(self.attack, PGD):
            self.attack.threat.check(x)
        self.whole = self.whole.to(x.device, x)
        self.threat = self.whole.for_any(x)
        for member in self.threat.members:  # an update does not wait for the host
            member.around(x)
        separable = self._shortcuts and not self.settings.attack_batch_statistics  # each sample's logits are its own
        if not (self._step.active and self._step_probed and self.model.still_serves(self.module, x)):
            self.model = Prepared(self.module, x, channels_last=self._shortcuts, fold=separable)
        rough = partial(self._descend, descent.step, True)
        probe = partial(probes.bfloat16_objection, self.model, rough, self.threat, self.model.arrange(x), y)
        self.precision.choose(survey, self.threat, x, probe, keep_precision)
        if separable and self._hardware.is_host:
            self._gradient = cpu.in_pieces(survey.activation // (2 if self.bfloat16 else 1))

    def status(self) -> Status:
        status = dict(self.model.status)
        if not self._shortcuts:
            status = dict.fromkeys((CHANNELS_LAST, FOLDING), "shortcuts is false")
        elif self.settings.attack_batch_statistics:
            status[FOLDING] = "the attack uses each batch's statistics"
        unused = None if self._step_probed or self.attack is None else "the attack is an object of its own"
        return status | {"bfloat16 attack": self.precision.attack_off, "compiled attack": self._step.off or unused}

    def face(self, turn: int, x: Tensor, ids: Tensor | None) -> None:
        """Take up the threat to the batch ``x``. The members of a union take turns."""
        self.threat = self.whole.members[turn % len(self.whole.members)]
        if self.threat.has_rows(x):
            if ids is None:
                raise ValueError("a mask per sample needs each sample's row as the third item of the loader's batches")
            self.threat = self.threat.at(ids, x)

    def ball(self, x: Tensor, scale: float = 1.0) -> Ball:
        return self.threat.around(x, scale * self.scale)

    def sizes(self, steps: int, default: float | None = None) -> list[float]:
        return [self.step_share or default or descent.default_step(steps)] * steps

    def _descend(self, step: Callable[..., Any], bfloat16: bool, *arguments: Any) -> Tensor:
        gradient = descent.input_gradient if step is self._step and self._step.active else self._gradient
        with self.precision.block(bfloat16):
            return descent.descend(self.model, *arguments, momentum=self._momentum, gradient=gradient, take_step=step)

    def ascend(self, loss: Loss, target: Tensor, ball: Ball, start: Tensor, sizes: Sequence[float]) -> Tensor:
        quick, plain = (partial(self._descend, step, self.bfloat16) for step in (self._step, descent.step))
        if self.usual and self._step.active and not self._step_probed:
            self._step_probed = True
            whole = self.threat.around(ball.centre)  # a warm-up's first radius is lost in rounding
            if not probes.is_as_strong(self.model, quick, plain, loss, target, whole) and self._step.active:
                self._step.give_up("compiled, it weakens the attack")
        if self.splits > 1:
            sizes = [1.2 * size / self.splits for size in sizes for _ in range(self.splits)]
        return (quick if self.usual else plain)(loss, target, ball, start, sizes)

    def perturb(self, x: Tensor, y: Tensor, *, start: Tensor | None = None) -> Tensor:
        """The attack that the user passed, kept within the threat model; else PGD on cross-entropy."""
        ball = self.ball(x)
        if self.attack is None:
            start = ball.sample() if start is None else start
            return self.ascend(cross_entropy, y, ball, start, self.sizes(self.steps))
        if type(self.attack) is PGD:  # its checks of the input would wait for the device
            with self.precision.block(self.bfloat16):
                examples = self.attack.run(self.model, x, y, self.scale, self.threat)
        else:
            examples = self.attack(self.model, x, y)
        return self.model.arrange(ball.project(examples.detach()))

    def nudge(self, x: Tensor) -> Tensor:
        """The start of TRADES and MART: ``x`` plus faint noise, because the KL term has no gradient at ``x``."""
        ball = self.ball(x)
        return (
            ball.sample() if self.settings.uniform_start else ball.project(x + ball.norm.noise(x) * (ball.radius / 32))
        )
