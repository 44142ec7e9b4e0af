import dataclasses
import importlib
import os

import pytest
import torch
from helpers import fitted, write_npz
from hypothesis import settings

from art_s2o.data.sources import open_split
from art_s2o.export.zoo import boards
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
torch.manual_seed(0)  # for the layers that parameter lists build

TINY = {
    "model_args": {"width": 4, "features": 16},
    "epochs": 3,
    "batch_size": 16,
    "eps_warmup": 0,
    "validation_interval": 1,
}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    importlib.import_module("art")  # its first import writes ~/.art, and fails if another process is doing so too


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "simulated_device" not in item.name)  # the longest starts first


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["ART_S2O_DATA"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def trained():
    return fitted()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tiny(data):
    return lambda **changes: load_recipe("cpu", **(TINY | {"data": str(data)} | changes))


@pytest.fixture(scope="session")
def finished_run(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("runs") / "run", device="cpu", progress=False)


@pytest.fixture(scope="module")
def board_run(tiny, tmp_path_factory):
    """A barely trained run on data that a patched board takes for its test set."""
    folder = tmp_path_factory.mktemp("board")
    data = write_npz(folder / "cifar10", 10, (3, 32, 32))
    run = train(tiny(data=str(data), method="clean", epochs=1, lr=0.001), folder / "run", device="cpu", progress=False)
    with pytest.MonkeyPatch.context() as patch:
        test = open_split(str(data), "test")[0].first(12)
        patch.setattr(boards, "BOARDS", (dataclasses.replace(boards.BOARDS[0], samples=12),))
        patch.setattr(boards.Board, "test_set", lambda *_: test)
        yield run, test
