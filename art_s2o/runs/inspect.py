"""A run's weight statistics, and its page."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from art_s2o.attacks import PGD
from art_s2o.data.arrays import as_inputs, hard
from art_s2o.evaluation.subject import examined
from art_s2o.network.layers import called_layers
from art_s2o.network.taps import inputs_of
from art_s2o.pages.run import run_page
from art_s2o.runs.evaluate import tag
from art_s2o.runs.folder import Run, is_run
from art_s2o.runs.reports import Reports
from art_s2o.runs.splits import used_by
from art_s2o.runs.targets import Target
from art_s2o.statistics import WeightStatistics, weight_statistics
from art_s2o.support import hardware, store
from art_s2o.support.randomness import seeded

_FEWEST_POINTS, _MOST_POINTS = 8, 1000


def feature_map(target: Target, device: torch.device, samples: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """t-SNE of the head's inputs under PGD-20, and the labels, of at most that many ``samples``."""
    from sklearn.manifold import TSNE

    shown, threat = target.samples.spaced(min(_MOST_POINTS, max(_FEWEST_POINTS, samples))), target.threat
    attack = PGD(**threat.arguments, seed=0)
    features = []
    with seeded(0), examined(target.model, device) as subject:
        for x, y in shown.blocks(batch_size):
            subject.meet(x := as_inputs(x, threat, device))
            examples = attack.run(subject.quick, x, hard(y).to(device))
            with inputs_of(dict([called_layers(subject.model, x).popitem()])) as calls:
                subject.logits(examples)
            features += [inputs.flatten(1).cpu() for _, inputs in calls]
        mapping = TSNE(perplexity=min(30, (sum(map(len, features)) - 1) / 3), init="random", random_state=0)
        points = mapping.fit_transform(torch.cat(features).numpy())
    return points, hard(shown.y).numpy()


def inspect_target(
    target: Target,
    source: str,
    *,
    own_data: bool,
    out: Path | None,
    device: str | None,
    samples: int,
    batch_size: int,
    **options: Any,
) -> tuple[WeightStatistics, Path]:
    """Write ``NAME.json`` and the page ``NAME.html``. A run's statistics are on its training data if ``own_data``."""
    run, place, threat = Run.open(source) if is_run(source) else None, hardware.choose_device(device), target.threat
    data = used_by(run)[0] if run and own_data else target.samples
    settings = [str(threat), threat.eps, threat.bounds, data.fingerprint(), batch_size, sorted(options.items())]
    options |= threat.arguments | {"samples": samples, "batch_size": batch_size, "training_samples": len(data)}
    statistics = weight_statistics(target.model, data, device=place, **options)
    stem = f"statistics-{statistics.setup.estimator}-{tag([dict(statistics.setup), *settings])}"
    path = (out or (run.folder if run else Path()) / stem).with_suffix(".json")
    statistics.save(path)
    history, report = (run.history(), Reports(run, target.label).best(threat)) if run else ([], None)
    points = feature_map(target, place, samples, batch_size)
    page = run_page(target.name, report, history, statistics, points, target.class_names)
    store.write_text(path.with_suffix(".html"), page)
    return statistics, path
