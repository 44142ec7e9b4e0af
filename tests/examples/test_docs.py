"""Every example of the README and the docs, with CIFAR-10 replaced by a few random images and recipes cut short."""

import doctest
import importlib
import itertools
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import TINY_SEARCH, blobs, command, write_images, write_npz

from art_s2o import recipes
from art_s2o.cli import main
from art_s2o.data import sources
from art_s2o.data.samples import Samples

ROOT = Path(__file__).parents[2]
FIRST = [ROOT / "README.md", ROOT / "docs/training.md"]  # they make the runs that other pages use
PAGES = [*FIRST, *sorted(set((ROOT / "docs").glob("*.md")) - set(FIRST))]
TOY = {"epochs": 1, "batch_size": 16, "max_iter": 1, "validation_size": 8, "validation_steps": 1, "train_size": 32}
TOY |= {"min_epoch": 0, "min_side": None, "pretrained": False}


def toy_images(name, split):
    x, y = blobs(*{"train": (60, 10), "test": (10, 10)}[split], shape=(3, 32, 32))
    return Samples((255 * x).byte().numpy(), y), None


@pytest.fixture(scope="module", autouse=True)
def toy_size(tmp_path_factory):
    def shrunk(cls, fields):
        search = TINY_SEARCH if cls is recipes.SearchRecipe else {}
        return recipes.Recipe.__base__.parse.__func__(cls, fields | TOY | search)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("docs"))
        patch.syspath_prepend(ROOT)
        Path("benchmarks").symlink_to(ROOT / "benchmarks")
        Path("new.png").write_bytes((write_images(Path("photos"), side=32) / "class0/0.png").read_bytes())
        Path("CIFAR-10-C").mkdir()
        for name, values in {"labels": np.zeros(5, int), "fog": np.zeros((5, 32, 32, 3), np.uint8)}.items():
            np.save(f"CIFAR-10-C/{name}.npy", values)
        patch.setattr(sources, "_named", toy_images)
        patch.setattr(recipes.Recipe, "parse", classmethod(shrunk))
        yield patch


def run_benchmark(name, words, patch):
    module = importlib.import_module(name)
    toy_flags = {
        "fast_suite": "--samples 4 --models pgd masked collapsed",
        "fast_paths": "--recipes digits --arithmetic TF32",
        "feed": "--files 20 --rounds 1 --threads 1",
        "identities": "--files 20",
        "muon": "--rounds 1",
        "precision": "--seeds 0",
        "speed": "--rounds 1 --threads 1 --models small_cnn",
        "statistics_memory": "--model small_cnn --samples 4",
        "threats": "--samples 1 --parts union cost",
        "finetune": "--folders animals",
        "time_to_robustness": "--seeds 0",
        "width": "--case 'a run on 1,000 PNG files' 100",
    }
    for constant, value in {"TESTED": 4, "ART_EPOCHS": 1, "COST_ROUNDS": 1}.items():
        if hasattr(module, constant):
            patch.setattr(module, constant, value)
    if name.endswith("speed"):
        patch.setitem(
            module.SIZES["cpu"], "small_cnn", module.SIZES["cpu"]["small_cnn"]._replace(batch_size=4, batches=1)
        )
    flags = shlex.split(toy_flags.get(name.rpartition(".")[2], ""))
    patch.setattr(sys, "argv", [name, *words, *flags, "--work", "work", "--results", "results"])
    module.main()


def run_line(line, patch):
    words = shlex.split(re.sub(r"^torchrun .* -m art_s2o", "art-s2o", line), comments=True)  # see test_distributed.py
    words = list(itertools.dropwhile(lambda word: "=" in word, words))  # variables of the environment
    if words[:2] == ["art-s2o", "sweep"]:  # its own processes would not be cut short
        printed = command(shlex.join([*words[1:], "--print-jobs"]))
        for part in printed.splitlines()[-1].split(" && "):
            run_line(part, patch)
    elif words[0] == "art-s2o":
        words += {"capacity": ["--widths", "2"], "restarts": ["--starts", "2"]}.get(words[1], [])
        assert main(words[1:]) in ((0, 2) if "--fail-under" in words else (0,)), line
    elif words[:2] == ["python", "-m"]:
        run_benchmark(words[2], words[3:], patch)
    elif words == ["make", "gpu-recipe"]:
        for step in re.findall(r"\$\(BIN\)/(art-s2o .*)", (ROOT / "Makefile").read_text()):
            run_line(step.replace("$(DATA)", "cifar10").replace("cuda", "cpu"), patch)
    elif words[:2] != ["pip", "install"]:  # .ci/run runs these itself, and the GPU's check needs one
        assert " ".join(words) in ("make demo", "make test", "make gpu-check"), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, toy_size):
    text, names = page.read_text(), {}
    torch.manual_seed(0)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if re.match(r"# \w+\.(yaml|py)\n", block):
            Path(block.split()[1]).write_text(block)
        elif language == "sh":
            for line in block.splitlines():
                run_line(line, toy_size)
        elif "import_robustbench" not in block:  # tests/contract runs that one
            exec(compile(block, page.name, "exec"), names)
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", text))


def test_the_api_page_lists_what_there_is():
    import art_s2o

    text = (ROOT / "docs/api.md").read_text()
    assert all(f"| `{name}" in text for name in art_s2o.__all__)
    for module, names in re.findall(r"^\| `(art_s2o\.\S+)` \| (.*?) \|", text, re.M):
        assert all(hasattr(importlib.import_module(module), name) for name in re.findall(r"\w+", names))


@pytest.mark.parametrize("name", ["art_s2o.s2o.regularizer", "art_s2o.attacks.gradient"])
def test_docstrings(name):
    failed, tried = doctest.testmod(importlib.import_module(name))
    assert (failed, tried > 0) == (0, True)


def test_fine_tuning_a_pretrained_timm_model(tmp_path):
    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except (OSError, RuntimeError) as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    torch.manual_seed(0)
    finetune = runpy.run_path(str(ROOT / "examples/finetune_timm.py"))["finetune"]
    report = finetune(str(write_npz(tmp_path, shape=(3, 32, 32), count=96)), epochs=5, eps="4/255", batch_size=16)
    assert report.setup["eps"] == 4 / 255
    assert report.robust_accuracy > 0.2
