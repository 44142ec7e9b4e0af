"""Training a supernet: a model with a ``sampled(seed)`` block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from art_s2o.network import supernets
from art_s2o.support.randomness import derive
from art_s2o.training.plugin import Plugin, Step


class Sampling(Plugin):
    """Each step attacks and trains a random sub-network."""

    @property
    def active(self) -> bool:
        return bool(supernets(self.context.model))

    @contextmanager
    def around_step(self, step: Step) -> Iterator[None]:
        with ExitStack() as stack:
            for number, supernet in enumerate(supernets(self.context.model)):
                stack.enter_context(supernet.sampled(derive(self.context.seed, step.number, number)))
            yield
