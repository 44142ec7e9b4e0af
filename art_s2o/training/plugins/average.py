"""The weight average, which then is the result of training."""

from timm.utils import ModelEmaV3
from torch import Tensor

from art_s2o.support.store import State
from art_s2o.training.plugin import Plugin, Step
from art_s2o.training.settings import AverageSettings


class Average(Plugin):
    """An exponential mean. After n steps its decay is at most (1 + n) / (10 + n), so it forgets the first weights."""

    Settings, runs_model = AverageSettings, False

    @property
    def active(self) -> bool:
        return self.settings.average > 0

    def start(self, x: Tensor) -> None:
        self._mean = ModelEmaV3(self.context.model, exclude_buffers=not self.settings.average_statistics)
        self.context.average = self._mean.module

    def after_step(self, step: Step) -> None:
        self._mean.decay = min(self.settings.average, (1 + step.number) / (10 + step.number))
        self._mean.update(self.context.model)

    def state_dict(self) -> State:
        return self._mean.module.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._mean.module.load_state_dict(state)
