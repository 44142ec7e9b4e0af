"""S²O in the loop: a regulariser for each member, and a clean pass for a method that has none."""

import math

from torch import Tensor

from art_s2o.network import frozen_statistics
from art_s2o.s2o import S2ORegularizer
from art_s2o.support.store import State
from art_s2o.training.batch import Batch
from art_s2o.training.plugin import Context, Plugin, Step
from art_s2o.training.settings import S2OSettings

_FEWEST_CLEAN = 16


class S2O(Plugin):
    """Its ``settings`` hold the strength and the variant as it worked them out, so that a run stores those."""

    Settings, figures = S2OSettings, ("s2o",)

    def __init__(self, settings: S2OSettings, context: Context) -> None:
        laplace = settings.form == "laplace"
        alpha = context.objective.soft_label_alpha if settings.alpha is None and not laplace else settings.alpha
        options: State = {"layers": settings.layers, "group": context.group} | settings.laplace
        if laplace and alpha is None and not settings.layers and context.objective.laplace_onset:
            options.setdefault("onset", context.objective.laplace_onset)
        self.regularizers = [S2ORegularizer(member, settings.form, alpha, **options) for member in context.members]
        first = self.regularizers[0]
        variant = vars(first.variant) if first.alpha and laplace else settings.laplace
        super().__init__(settings.model_copy(update={"alpha": first.alpha, "laplace": variant}), context)
        # Every sample weighs the same. Giving the few clean ones half of the penalty adds noise, which costs accuracy.
        self._clean_weight = settings.clean_share / (settings.clean_share + settings.clean_interval)

    @property
    def active(self) -> bool:
        return self.settings.alpha > 0

    def _clean_part(self, step: Step, batch: Batch, s2o: S2ORegularizer) -> Tensor | float:
        """From part of every few batches. It has its own backward pass, which frees its memory before the next."""
        if step.number % self.settings.clean_interval:
            return 0.0
        size = max(_FEWEST_CLEAN, math.ceil(self.settings.clean_share * len(batch.x)))
        with frozen_statistics(self.context.members[batch.member]), s2o.record():
            batch.model(batch.x[:size])
        penalty = self._clean_weight * self.settings.clean_interval * s2o.penalty(stream="clean")
        (batch.share * s2o.alpha * penalty).backward()
        return penalty.detach()

    def penalty(self, step: Step, batch: Batch) -> Tensor:
        s2o = self.regularizers[batch.member]
        s2o.alpha = self.settings.alpha * step.warmed(self.settings.alpha_warmup)
        both = self.context.objective.uses_clean_logits or s2o.form == "soft-label" or batch.x_adv is batch.x
        clean = 0.0 if both else self._clean_part(step, batch, s2o)
        with s2o.record():
            _ = batch.clean_logits if both else None, batch.adversarial_logits
        penalty = s2o.penalty(batch.label)
        batch.figures["s2o"] = penalty = penalty if both else clean + (1 - self._clean_weight) * penalty
        batch.fit_weight *= s2o.fit_weight
        return s2o.alpha * penalty

    def state_dict(self) -> State:
        return {str(member): s2o.state_dict() for member, s2o in enumerate(self.regularizers)}

    def load_state_dict(self, state: State) -> None:
        for member, s2o in enumerate(self.regularizers):
            s2o.load_state_dict(state[str(member)])
