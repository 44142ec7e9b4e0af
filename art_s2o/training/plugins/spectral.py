"""Spectral clipping and LOTOS in the loop."""

from torch import Tensor

from art_s2o.spectral import LOTOS, SpectralClipping
from art_s2o.support.store import State
from art_s2o.training.plugin import Plugin, Step
from art_s2o.training.settings import ClippingSettings, LOTOSSettings


class _Tracking(Plugin):
    """Its state is the singular vectors, which a second fit goes on with."""

    runs_model = False
    _tracker: LOTOS | SpectralClipping

    def state_dict(self) -> State:
        return self._tracker.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._tracker.load_state_dict(state)


class Clipping(_Tracking):
    Settings = ClippingSettings
    _tracker: SpectralClipping

    @property
    def active(self) -> bool:
        return self.settings.spectral_limit is not None

    def start(self, x: Tensor) -> None:
        if not hasattr(self, "_tracker"):
            self._tracker = SpectralClipping(self.context.model, x, self.settings.spectral_limit, self.context.group)

    def after_step(self, step: Step) -> None:
        if step.number % self.settings.spectral_interval == 0:
            self._tracker(step.number)


class Orthogonality(_Tracking):
    """LOTOS."""

    Settings = LOTOSSettings
    _tracker: LOTOS

    @property
    def active(self) -> bool:
        return self.settings.lotos > 0

    def start(self, x: Tensor) -> None:
        if not hasattr(self, "_tracker"):
            self._tracker = LOTOS(self.context.model, x, self.settings.lotos_k, self.settings.lotos_mal)

    def weight_penalty(self, step: Step) -> Tensor:
        return self.settings.lotos * self._tracker()
