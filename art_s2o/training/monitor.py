"""Watching a model between epochs: robust validation, and the two ways in which training fails quietly."""

import torch
from torch import Tensor, nn

from art_s2o import distributed, hardware
from art_s2o.attacks import PGD, MarginPGD
from art_s2o.data.arrays import as_inputs, hard
from art_s2o.data.samples import Samples
from art_s2o.network import Prepared, device_of, frozen
from art_s2o.network.layers import called_layers
from art_s2o.randomness import seeded
from art_s2o.s2o.measures import input_factors, measure
from art_s2o.threat import ThreatModel

AT_CHANCE = "accuracy is still at chance"
_MEASURED_SAMPLES = 4096
_MEASURED_WIDTH = 2048


def accuracies(
    model: nn.Module, samples: Samples, threat: ThreatModel, steps: int, batch_size: int
) -> tuple[float, float]:
    """Clean accuracy, and the worst case of PGD on the margin and on cross-entropy (clean again for 0 steps).

    The starts are the same at every call, so that epochs differ by their weights alone.
    """
    device = device_of(model)
    kinds = (MarginPGD, PGD) if steps else ()
    attacks = [kind(threat.eps, norm=threat.norm, bounds=threat.bounds, steps=steps, seed=0) for kind in kinds]
    counts, prepared = torch.zeros(2, device=device), None

    def correct(x: Tensor, y: Tensor) -> Tensor:
        assert prepared is not None
        with torch.no_grad():
            logits = prepared(x)
        return (logits.argmax(1) == y) & logits.isfinite().any(1)

    def count(x: Tensor, y: Tensor) -> Tensor:
        assert prepared is not None
        clean = standing = correct(x, y)
        for attack in attacks:
            x, y = prepared.arrange(x[standing]), y[standing]
            standing = correct(attack.run(prepared, x, y), y) if len(x) else standing[:0]
        return torch.stack([clean.sum(), standing.sum()])

    def within_memory(x: Tensor, y: Tensor) -> Tensor:
        """Float32 may not fit where training in bfloat16, or on smaller batches, did."""
        try:
            return count(x, y)
        except (RuntimeError, MemoryError) as error:
            if not hardware.out_of_memory(error) or len(x) == 1:
                raise
        return torch.stack(list(map(within_memory, x.chunk(2), y.chunk(2)))).sum(0)

    with frozen(model):
        for index, (x, target) in enumerate(samples.blocks(batch_size)):
            if index % distributed.world_size() != distributed.rank():
                continue
            x, y = as_inputs(x, threat, device), hard(target).to(device)
            prepared = prepared or Prepared(model, x, fold=bool(steps))
            with seeded(index):
                counts += within_memory(x, y)
    distributed.add_up([counts])
    clean, robust = counts.tolist()
    return clean / len(samples), robust / len(samples)


def head_measures(model: nn.Module, samples: Samples, threat: ThreatModel, batch_size: int) -> dict[str, float]:
    """The head's correlation, effective rank and dead units on clean samples; nothing for a very wide head."""
    batches = [as_inputs(x, threat, device_of(model)) for x, _ in samples.first(_MEASURED_SAMPLES).blocks(batch_size)]
    with frozen(model), seeded(0):
        head = dict(list(called_layers(model, batches[0]).items())[-1:])
        if not head or any(layer.weight[0].numel() > _MEASURED_WIDTH for layer in head.values()):
            return {}
        (factor,) = input_factors(model, head, batches).values()
    return measure(factor)._asdict() if factor.isfinite().all() else {}


def at_chance(accuracy: float, labels: Tensor) -> bool:
    """No better than always answering the commonest class."""
    commonest = float(labels.bincount().max()) / len(labels)
    return commonest < 1 and accuracy <= commonest + 0.02 * (1 - commonest)


def has_collapsed(robust_accuracy: float, peak: float) -> bool:
    """Catastrophic overfitting: accuracy under PGD fell by over 20 points, or by over 10 points and two thirds."""
    return peak - robust_accuracy > min(0.2, max(0.1, 2 * peak / 3))
