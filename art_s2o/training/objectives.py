"""Training methods. Each makes examples, then gives a fit term and a consistency term."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from art_s2o.attacks.losses import cross_entropy, divergence
from art_s2o.data.arrays import hard, soft
from art_s2o.support.imports import import_object
from art_s2o.support.store import State
from art_s2o.threat import per_sample
from art_s2o.training.adversary import Adversary
from art_s2o.training.batch import Batch
from art_s2o.training.stateful import Stateful

Terms = tuple[Tensor, Tensor | float]


class Objective(Stateful):
    """PGD adversarial training (Madry et al., 2018), and the base of every other method.

    A subclass changes :meth:`examples`, :meth:`__call__` or both. Here the loss is CE(z', y), with x' from PGD.

    Attributes:
        uses_clean_logits: Its loss runs the model on the clean inputs too, so S²O can listen to that pass.
        one_step: Its attack is one step, so training is watched for catastrophic overfitting.
        takes_attack: An attack object of the user's can make its examples.
        own_attack_loss: Of one of our attack objects it keeps only the steps.
        soft_label_alpha: The default strength of the ``soft-label`` form.
        laplace_onset: The default ``onset`` of ``laplace``, where it is not the usual one.
        awp_gamma: The default size of AWP's perturbation.
    """

    uses_clean_logits = False
    one_step = False
    takes_attack = True
    own_attack_loss = False
    soft_label_alpha = 0.1
    laplace_onset: float | None = None
    awp_gamma = 0.01

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs to train on and their targets. ``adversary.perturb(x, y)`` attacks the frozen model."""
        return adversary.perturb(x, hard(target)), target

    def __call__(self, batch: Batch) -> Terms:
        """The fit term, which ``soft-label`` rescales, and the consistency term, which it leaves alone."""
        return batch.criterion(batch.adversarial_logits, batch.target), 0.0


class Clean(Objective):
    takes_attack = False

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return x, target


class _Consistent(Objective):
    uses_clean_logits = True
    soft_label_alpha = 0.3
    awp_gamma = 0.005

    def __init__(self, beta: float = 6.0) -> None:
        self.beta = beta


class TRADES(_Consistent):
    """CE(z, y) + beta KL(p || p'), with x' raising that KL (Zhang et al., 2019)."""

    own_attack_loss = True
    laplace_onset = 0.45  # its examples ignore the label, so they are fitted better

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if adversary.attack is not None:
            return super().examples(adversary, x, target)
        with torch.no_grad():
            clean_logits = adversary.model(x).float()
        sizes = adversary.sizes(adversary.steps)
        return adversary.ascend(divergence, clean_logits, adversary.ball(x), adversary.nudge(x), sizes), target

    def __call__(self, batch: Batch) -> Terms:
        fit = batch.criterion(batch.clean_logits, batch.target)
        gaps = divergence(batch.adversarial_logits, batch.clean_logits)
        return fit, self.beta * batch.criterion.reduce(gaps, batch.y)


class MART(_Consistent):
    """-ln p'_y - ln(1 - max other p') + beta (1 - p_y) KL(p || p') (Wang et al., 2020)."""

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return adversary.perturb(x, hard(target), start=adversary.nudge(x)), target

    def __call__(self, batch: Batch) -> Terms:
        clean, adversarial, index = batch.clean_logits, batch.adversarial_logits, batch.y[:, None]
        rival = adversarial.softmax(1).scatter(1, index, 0).amax(1)
        fit = batch.criterion(adversarial, batch.target) - batch.criterion.reduce((1.0001 - rival).log(), batch.y)
        doubt = 1 - clean.softmax(1).gather(1, index)[:, 0]
        return fit, self.beta * batch.criterion.reduce(doubt * divergence(adversarial, clean), batch.y)


class AVMixup(Objective):
    """Mix each input with its adversarial vertex x + gamma (x' - x), and its label likewise (Lee et al., 2020).

    Args:
        gamma: How far the vertex lies, as a multiple of the attack's perturbation.
        clean_confidence: The true class's share of the label at the clean input.
        vertex_confidence: Its share at the vertex.
    """

    def __init__(self, gamma: float = 2.0, clean_confidence: float = 1.0, vertex_confidence: float = 0.1) -> None:
        self.gamma, self.clean_confidence, self.vertex_confidence = gamma, clean_confidence, vertex_confidence

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        vertex = x.lerp(adversary.perturb(x, hard(target)), self.gamma).clamp(*adversary.threat.bounds_on(x.device))
        share = torch.rand(len(x), 1, device=x.device)
        # With under ten classes the published 0.1 would make the true class the least likely one.
        at_vertex = max(self.vertex_confidence, 1 / adversary.num_classes)
        confidence = share * self.clean_confidence + (1 - share) * at_vertex
        rows = soft(target, adversary.num_classes)
        mixed = confidence * rows + (1 - confidence) * (1 - rows) / (adversary.num_classes - 1)
        return vertex.lerp(x, per_sample(share, x)), mixed


class Fast(Objective):
    """One step of 1.25 eps from a uniform start (Wong et al., 2020)."""

    one_step = True
    takes_attack = False

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        ball = adversary.ball(x)
        return adversary.ascend(cross_entropy, hard(target), ball, ball.sample(), adversary.sizes(1, 1.25)), target


class NFGSM(Fast):
    """Noise of 2 eps, then one step of eps, with no projection onto the eps ball (de Jorge et al., 2022)."""

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        (size,) = adversary.sizes(1, 1.0)
        reach = 2 + size
        start = adversary.ball(x, 2).sample()
        return adversary.ascend(cross_entropy, hard(target), adversary.ball(x, reach), start, [size / reach]), target


class FGSM(Fast):
    """One step of eps from the clean input (Goodfellow et al., 2015). It soon collapses, and is here for study."""

    def examples(self, adversary: Adversary, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return adversary.ascend(cross_entropy, hard(target), adversary.ball(x), x, [1.0]), target


class Paired(_Consistent, Fast):
    """CE(z', y) + beta JS(p, p'), with the one step of :class:`Fast`. It is meant for strong label smoothing.

    The term is that of LIET, here between the clean input and its example.
    """

    def __init__(self, beta: float = 30.0) -> None:
        super().__init__(beta)

    def __call__(self, batch: Batch) -> Terms:
        pair = batch.clean_logits, batch.adversarial_logits
        middle = torch.logaddexp(*(logits.log_softmax(1) for logits in pair))
        gaps = (divergence(middle, pair[0]) + divergence(middle, pair[1])) / 2
        return batch.criterion(pair[1], batch.target), self.beta * batch.criterion.reduce(gaps, batch.y)


class _Function(Objective):
    uses_clean_logits = True

    def __init__(self, terms: Callable[..., Terms], arguments: Mapping[str, Any]) -> None:
        self._terms: Any = terms
        self._arguments = arguments

    def __call__(self, batch: Batch) -> Terms:
        terms = self._terms(batch, **self._arguments)
        if not (isinstance(terms, tuple) and len(terms) == 2):
            raise ValueError("an objective must return a pair (fit, consistency); the second may be 0")
        return terms

    def state_dict(self) -> State:
        return getattr(type(self._terms), "state_dict", Stateful.state_dict)(self._terms)

    def load_state_dict(self, state: State) -> None:
        getattr(type(self._terms), "load_state_dict", Stateful.load_state_dict)(self._terms, state)


Method = str | type[Objective] | Callable[[Batch], Terms]
METHODS: dict[str, type[Objective]] = {
    "pgd": Objective,
    "trades": TRADES,
    "mart": MART,
    "avmixup": AVMixup,
    "fast": Fast,
    "nfgsm": NFGSM,
    "fgsm": FGSM,
    "paired": Paired,
    "clean": Clean,
}


def create_objective(
    method: Method, beta: float | None = None, arguments: Mapping[str, Any] | None = None
) -> Objective:
    """From a method's name, ``module:name``, an :class:`Objective`, or a function of a :class:`Batch`."""
    found: Any = method
    if isinstance(method, str):
        found = import_object(method) if ":" in method else METHODS.get(method.lower())
    if not callable(found):
        raise ValueError(f"unknown method {method!r}; use {', '.join(METHODS)} or an objective of your own")
    if beta is not None and not (isinstance(found, type) and issubclass(found, _Consistent)):
        raise ValueError(f"beta belongs to the methods trades, mart and paired, and the method is {method!r}")
    arguments = dict(arguments or {}) | ({} if beta is None else {"beta": beta})
    try:
        inspect.signature(found).bind(*([] if isinstance(found, type) else [None]), **arguments)
    except TypeError as error:
        raise ValueError(f"method_args do not fit the method {method!r}: {error}") from None
    if isinstance(found, type):
        found, arguments = found(**arguments), {}
    return found if isinstance(found, Objective) else _Function(found, arguments)
