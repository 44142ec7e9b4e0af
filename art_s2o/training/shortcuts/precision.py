"""Which of one network's passes run in bfloat16. Weights, examples and losses always stay in float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from art_s2o.network import autocast
from art_s2o.support import hardware
from art_s2o.threat import ThreatModel
from art_s2o.training.settings import ShortcutSettings
from art_s2o.training.shortcuts import cpu, probes
from art_s2o.training.shortcuts.survey import Survey

_SMALLEST_WORTH_CASTING = 2**14


class Precision:
    """``amp=True`` is followed unprobed. Otherwise bfloat16 has to be native, quicker and as strong.

    Attributes:
        attack_off: Why the attack runs in float32, or None.
        update_off: Likewise for the passes that give the weights' gradients.
        passed: The last probe's verdict; None before the first. A run that resumes keeps it.
    """

    def __init__(self, settings: ShortcutSettings, device: torch.device, compiled: bool) -> None:
        self._settings, self._device, self._compiled = settings, device, compiled
        self._hardware, self._unfused = hardware.describe(device), False
        self.attack_off: str | None = "not yet probed"
        self.update_off: str | None = self.attack_off
        self.passed: bool | None = None

    def _obstacle(self, survey: Survey, threat: ThreatModel, x: Tensor) -> str | None:
        settings, host = self._settings, self._hardware.is_host
        if (reason := self._hardware.why_no_bfloat16(asked=bool(settings.amp))) or settings.amp:
            return reason
        obstacles = {
            "shortcuts is false": not settings.shortcuts,
            "attack_amp is false": not settings.attack_amp,
            "amp is false": settings.amp is False and not host,
            "the model is too small to gain": host and survey.activation < _SMALLEST_WORTH_CASTING,
            "grouped convolutions are slower in it": host and survey.grouped,
            "it would round the input by over eps/4": probes.rounds_away(threat, x),
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def choose(
        self, survey: Survey, threat: ThreatModel, x: Tensor, probe: Callable[[], str | None], keep: bool
    ) -> None:
        """``probe`` gives its objection to attacking within :meth:`block`. ``keep`` trusts the last one."""
        settings = self._settings
        self._unfused = (
            settings.shortcuts
            and self._hardware.is_host
            and not self._compiled
            and 0 < survey.tokens <= cpu.MOST_TOKENS
        )
        reason = self._obstacle(survey, threat, x)
        if reason is None and not settings.amp:
            if keep and self.passed is not None:
                reason = None if self.passed else "it failed the last probe"
            else:
                reason = probe()
            self.passed = reason is None
        self.attack_off, self.update_off = reason, reason or ("amp is false" if settings.amp is False else None)

    @contextmanager
    def block(self, bfloat16: bool) -> Iterator[None]:
        with autocast(self._device, bfloat16), cpu.unfused_attention() if bfloat16 and self._unfused else nullcontext():
            yield
