"""Seeds that follow from one root seed, used without disturbing the caller's random state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from art_s2o.support import hardware


def derive(*parts: int) -> int:
    """An independent 32-bit seed for each tuple of whole numbers."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def resolve_seed(seed: int | None) -> int:
    """The seed given, or one that follows from torch's global state, which is not advanced."""
    if seed is not None:
        if seed < 0:
            raise ValueError(f"seed must be zero or more, not {seed}")
        return int(seed)
    with torch.random.fork_rng(devices=[]):
        return int(torch.randint(2**31, ()))


def reseed(seed: int) -> None:
    """Seed torch (the CPU and every accelerator in use), NumPy and Python. Call it only inside :func:`seeded`."""
    torch.default_generator.manual_seed(seed)
    kind, devices = hardware.seeded_devices()
    if devices:
        (torch.cuda.manual_seed_all if kind == "cuda" else torch.mps.manual_seed)(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def seeded(*parts: int) -> Iterator[None]:
    """Run a block from a seed of its own, then put the global generators back as they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    kind, devices = hardware.seeded_devices()
    with torch.random.fork_rng(devices, device_type=kind):
        try:
            reseed(derive(*parts))
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
