"""What ``torchrun`` tells a process. Nothing else reads it from the environment."""

import os


def launched() -> bool:
    """Whether this is one of several processes that ``torchrun`` started."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def number(name: str, alone: int = 0) -> int:
    """``RANK``, ``LOCAL_RANK`` or ``LOCAL_WORLD_SIZE``; ``alone`` in a process that was started by itself."""
    return int(os.environ.get(name, alone))
