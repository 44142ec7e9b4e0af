"""``art-s2o inspect``."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from art_s2o.cli.common import ModelOptions, say


def inspect(
    model: str,
    /,
    *,
    estimator: Literal["laplace", "sampling"] = "laplace",
    layers: list[str] | None = None,
    samples: int = 2048,
    data: str | None = None,
    eps: str | None = None,
    norm: str | None = None,
    weights: str | None = None,
    out: Path | None = None,
    batch_size: int = 16,
    device: str | None = None,
    seed: int = 0,
    described: Annotated[ModelOptions | None, Parameter(name="*")] = None,
) -> None:
    """Print each layer's weight correlation and the complexity score, and write the run's page.

    Args:
        model: A run folder, a timm name or module:factory.
        estimator: laplace or sampling.
        layers: Only these Linear or Conv2d layers.
        samples: Most samples used.
        data: The data; a run's training data if not given.
        eps: The radius, such as 8/255; a run's own if not given.
        norm: Linf, L2, L1 or module:Class.
        weights: best or last for a run; else a weights file.
        out: The JSON file's path; the page goes beside it. In the run, else here, if not given.
        batch_size: Samples per pass.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
        seed: Seed of the attack and the sampler.
    """
    from art_s2o.runs.inspect import inspect_target
    from art_s2o.runs.targets import open_target

    described = described or ModelOptions()
    target = open_target(
        model, weights=weights, model_options=vars(described), data=data, eps=eps, norm=norm, score_training_data=True
    )
    options: dict[str, Any] = {"estimator": estimator, "layers": layers, "samples": samples, "batch_size": batch_size}
    statistics, path = inspect_target(
        target, model, own_data=data is None, out=out, device=device, seed=seed, **options
    )
    say(f"{statistics}\n\nStatistics: {path}\nPage:       {path.with_suffix('.html')}")
