import pytest
from helpers import write_npz
from torch import nn

from art_s2o.recipes import load_recipe
from benchmarks import flops

LAYERS = 2 * 192 * 16, 2 * 16 * 3


def two_layers(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, num_classes))


@pytest.mark.parametrize(
    ("changes", "steps", "passes"),
    [({"method": "pgd", "max_iter": 3}, 3, 1), ({"method": "fast"}, 1, 1), ({"method": "paired"}, 1, 2)],
)
def test_the_count_is_that_of_the_passes(changes, steps, passes, tmp_path):
    data = str(write_npz(tmp_path, shape=(3, 8, 8), count=96))
    options = {"model": f"{__name__}:two_layers", "epochs": 5, "batch_size": 16, "validation_size": 0, "alpha": 0}
    counted = flops.count(load_recipe("cpu", data=data, optimizer="muon", **options | changes))
    update = 3 * sum(LAYERS) - LAYERS[0]  # the input needs no gradient
    assert counted.passes == 5 * 96 * (steps * 2 * sum(LAYERS) + passes * update)
    assert counted.optimizer > 0
