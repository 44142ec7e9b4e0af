import pytest
import torch

from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.classes import name_outputs
from art_s2o.data.samples import Samples
from art_s2o.data.sources import Source
from art_s2o.threat import ThreatModel

KNOWN = ["tabby, tabby cat, n021", "crane", "golden retriever", "crane"]


def outputs(*given, **label_map):
    names = name_outputs(given, KNOWN, None, label_map, trained_on=False)
    return [names.index(name) for name in given]


def test_some_of_a_models_classes():
    assert outputs("Golden_Retriever", "n021") == [2, 0]
    assert outputs("cat", "crane", cat="Tabby Cat", crane="3") == [0, 3]
    assert outputs("2", "3") == [2, 3]
    assert outputs("a", "b", "c", "d") == [0, 1, 2, 3]
    for given, label_map, cause in [
        (["crane"], {}, r"outputs \[1, 3\]"),
        (["cat"], {}, "--label-map"),
        (["cat"], {"cat": "4"}, "no class of the model"),
        (["cat"], {"dog": "1"}, "names 'dog'"),
        (["cat", "tabby"], {"cat": "0"}, "same output"),
    ]:
        with pytest.raises(ValueError, match=cause):
            outputs(*given, **label_map)


@pytest.mark.parametrize(("balance", "counts"), [(0, [180, 20]), (0.5, [150, 50]), (1, [100, 100])])
def test_a_small_unequal_set_is_repeated(balance, counts):
    samples = Samples(torch.rand(10, 2), [0] * 9 + [1])
    batches = ShuffledBatches(samples, 50, ThreatModel(0.1), torch.device("cpu"), min_epoch=200, balance=balance)
    shards = list(batches.epoch(0, 0, 0))
    assert torch.cat([shard.target for shard in shards]).bincount().tolist() == counts
    assert torch.cat([shard.ids for shard in shards]).bincount()[:9].float().std() < 0.6


@pytest.mark.parametrize("model", [{}, {"outputs": 10}, {"classes": ["cat", "dog"]}])
def test_a_folder_without_classes_is_named_as_that(model, tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").touch()
    with pytest.raises(ValueError, match="has no images in class folders"):
        Source(str(tmp_path), **model).to_evaluate()
