"""A run's weight statistics, and its page."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from art_s2o import distributed, store
from art_s2o.attacks import PGD
from art_s2o.data.arrays import as_inputs, hard
from art_s2o.evaluation.subject import examined
from art_s2o.network.layers import Calls, Tap, called_layers, listening
from art_s2o.randomness import seeded
from art_s2o.runs.evaluate import tag
from art_s2o.runs.folder import Run, is_run
from art_s2o.runs.page import render_run_page
from art_s2o.runs.reports import Reports
from art_s2o.runs.splits import used_by
from art_s2o.runs.targets import Target
from art_s2o.statistics import WeightStatistics, weight_statistics

_FEWEST_POINTS, _MOST_POINTS = 8, 1000


def feature_map(target: Target, device: torch.device, samples: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """t-SNE of the head's inputs under PGD-20, and the labels, of at most that many ``samples``."""
    from sklearn.manifold import TSNE

    shown, threat = target.samples.spaced(min(_MOST_POINTS, max(_FEWEST_POINTS, samples))), target.threat
    attack = PGD(threat.eps, norm=threat.norm, bounds=threat.bounds, seed=0)
    calls: Calls = []
    with seeded(0), examined(target.model, device) as subject:
        for x, y in shown.blocks(batch_size):
            x = as_inputs(x, threat, device)
            subject.meet(x)
            examples, (name, head) = (
                attack.run(subject.quick, x, hard(y).to(device)),
                called_layers(subject.model, x).popitem(),
            )
            with listening({name: Tap(name, head, calls, output=False)}):
                subject.logits(examples)
        features = torch.cat([inputs.flatten(1) for _, inputs in calls]).cpu().numpy()
        points = TSNE(perplexity=min(30, (len(features) - 1) / 3), init="random", random_state=0).fit_transform(
            features
        )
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
    run, place, threat = Run.open(source) if is_run(source) else None, distributed.choose_device(device), target.threat
    data = used_by(run)[0] if run and own_data else target.samples
    statistics = weight_statistics(
        target.model,
        data,
        eps=threat.eps,
        norm=threat.norm,
        bounds=threat.bounds,
        samples=samples,
        batch_size=batch_size,
        training_samples=len(data),
        device=place,
        **options,
    )
    settings = [statistics.setup, threat.eps, threat.bounds, data.fingerprint(), batch_size, sorted(options.items())]
    stem = f"statistics-{statistics.setup['estimator']}-{tag(settings)}"
    path = (out or (run.folder if run else Path()) / stem).with_suffix(".json")
    statistics.save(path)
    history, report = (run.history(), Reports(run, target.label).best(threat)) if run else ([], None)
    points = feature_map(target, place, samples, batch_size)
    page = render_run_page(target.name, report, history, statistics, points, target.class_names)
    store.write_text(path.with_suffix(".html"), page)
    return statistics, path
