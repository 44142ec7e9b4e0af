"""PGD (Madry et al., 2018), and FGSM, BIM, MI-FGSM and CW-20 as settings of it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from art_s2o.attacks.descent import Best, default_step, descend
from art_s2o.attacks.losses import Loss, cross_entropy, margin
from art_s2o.data.arrays import as_inputs, as_labels
from art_s2o.network import Forward, count_classes, frozen, logits_of
from art_s2o.support.randomness import resolve_seed, seeded
from art_s2o.threat import Bounds, Eps, NormLike, ThreatModel, largest_radius

Attack = Callable[[Forward, Tensor, Tensor], Tensor]


class PGD:
    """Projected gradient descent (Madry et al., 2018). ``attack(model, x, y)`` gives each sample's worst point.

    Each step is x <- project(x + step_size * direction(gradient of the loss)), in the ball of radius eps.

    Example:
        >>> x, y = torch.rand(5, 4), torch.zeros(5, dtype=torch.long)
        >>> adversarial = PGD("8/255", steps=10)(nn.Linear(4, 3), x, y)
        >>> bool((adversarial - x).abs().max() <= 8.001 / 255)
        True

    Args:
        eps: The radius, in the units of ``bounds``; an array of radii; or a union, of whose norms each gets its runs.
        norm: Linf, L2, L1 or a :class:`art_s2o.threat.Norm`.
        bounds: The lowest and highest valid input.
        mask: 1 where the input may change, for all samples or for each. A call may bring its own.
        step_size: For the largest radius, or a union's first. It follows from ``eps`` and ``steps`` if not given.
        restarts: The number of runs. Without ``random_start`` they are all alike.
        momentum: The decay of the running sum of normalised gradients that a step follows.
        loss: A per-sample function of logits and labels, which the attack raises.
        targeted: ``y`` is then the class to reach.
        seed: Follows from torch's global state if not given. Successive calls draw different starts.
    """

    def __init__(
        self,
        eps: Eps,
        *,
        norm: NormLike = "Linf",
        bounds: Bounds = (0, 1),
        mask: ArrayLike | None = None,
        steps: int = 20,
        step_size: ArrayLike | None = None,
        restarts: int = 1,
        random_start: bool = True,
        momentum: float = 0.0,
        loss: Loss = cross_entropy,
        targeted: bool = False,
        seed: int | None = None,
    ) -> None:
        if steps < 1 or restarts < 1:
            raise ValueError(f"steps and restarts must be 1 or more, not {steps} and {restarts}")
        self.threat = ThreatModel(eps, norm, bounds, mask)
        self.steps, self.restarts, self.random_start = steps, restarts, random_start
        self.momentum, self.loss, self.targeted = momentum, loss, targeted
        self.step_share = default_step(steps)
        if step_size is not None and self.threat.eps:
            self.step_share = largest_radius(step_size, "step_size") / self.threat.eps
        self._seed, self._calls = resolve_seed(seed), 0

    def __call__(self, model: Forward, x: Tensor, y: Tensor, mask: ArrayLike | None = None) -> Tensor:
        """Examples like ``x``, for labels ``y`` as indices or one-hot. The model is run in eval mode."""
        self._calls += 1
        with frozen(model) if isinstance(model, nn.Module) else nullcontext(), seeded(self._seed, self._calls):
            x = as_inputs(x, self.threat).clone()
            threat = self.threat.with_mask(mask)
            threat.check(x)
            threat.check_rows(x, len(x))
            labels = as_labels(y, count_classes(model, x), len(x)).to(x.device, copy=True)
            return torch.empty_like(x).copy_(self.run(partial(logits_of, model), x, labels, threat=threat))

    def run(
        self, model: Forward, x: Tensor, y: Tensor, scale: float = 1.0, threat: ThreatModel | None = None
    ) -> Tensor:
        """The attack alone, at ``scale`` times eps. The caller checks the input, freezes the model and seeds torch."""
        sign = -1 if self.targeted else 1
        balls = [member.around(x, scale) for member in (threat or self.threat).members] * self.restarts
        best = Best(x, lambda logits: sign * margin(logits, y))
        for ball in balls:
            last = descend(
                model,
                lambda logits, y: sign * self.loss(logits, y),
                y,
                ball,
                ball.sample() if self.random_start else x,
                [self.step_share] * self.steps,
                momentum=self.momentum,
                observe=best if self.steps > 1 or len(balls) > 1 else None,
            )
        return best.x if self.steps > 1 or len(balls) > 1 else last


def within(attack: Attack, threat: ThreatModel) -> Attack:
    """A :meth:`PGD.run` with the masks of one batch, which ``threat`` has. Any other attack as it is."""
    own = getattr(attack, "__self__", None)
    return partial(own.run, threat=threat) if isinstance(own, PGD) else attack


FGSM = partial(PGD, steps=1, random_start=False)
BIM = partial(PGD, steps=10, random_start=False)
MIFGSM = partial(PGD, steps=10, random_start=False, momentum=1.0)
MarginPGD = partial(PGD, loss=margin)
FGSM.__doc__ = ":class:`PGD` with one step of eps from the clean input (Goodfellow et al., 2015)."
BIM.__doc__ = ":class:`PGD` with ten steps from the clean input (Kurakin et al., 2017)."
MIFGSM.__doc__ = ":class:`PGD` with ten steps from the clean input and a momentum of one (Dong et al., 2018)."
MarginPGD.__doc__ = ":class:`PGD` on the best other logit less the true one (Carlini and Wagner, 2017)."
