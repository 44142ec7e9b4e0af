"""From what earlier releases stored to what this one reads. ``runs/first_format.py`` has the splits of format 1."""

from typing import Any

# Each setting that format 1 lacks, with the value that trains as format 1 did. A changed default must not reach it.
_LATER_SETTINGS: dict[str, object] = {"average_statistics": True, "norm_momentum": None, "plugins": []} | dict.fromkeys(
    ("uniform_start", "attack_batch_statistics", "extra_generated"), False
)


_LATER_SETTINGS |= {"min_epoch": 0, "balance": 0.0, "method_args": {}, "ignore": []}
_LATER_SETTINGS |= dict.fromkeys(("min_side", "mask", "label"))


def settings(fields: dict[str, Any]) -> dict[str, Any]:
    """The stored settings of a run or a search, with those that came later."""
    if not isinstance(fields, dict):
        raise ValueError("the settings are missing")
    if fields.get("laplace") and isinstance(fields["laplace"], dict):
        fields = fields | {"laplace": {"onset": 0.0} | fields["laplace"]}
    watched = str(fields.get("method")).lower() in ("fast", "nfgsm") or ":" in str(fields.get("method"))
    return _LATER_SETTINGS | {"on_collapse": "stop" if watched else "ignore"} | fields


def checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Older ones hold S²O's factors with each learner, and may lack the objective's state."""
    state = {key: {"splits": 1} | part if "learner_" in key else part for key, part in state.items()}
    factors = {key.removeprefix("learner_"): part.get("s2o") for key, part in state.items() if "learner_" in key}
    return {"next_probe": 0, "objective": {}, "s2o": factors} | state
