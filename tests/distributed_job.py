"""Run by test_distributed.py, alone and under torchrun: FOLDER DATA. Each rank saves what it ends with."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import TINY_SEARCH, blobs, classifier_for, cnn, fitted

from art_s2o import AdversarialTrainerS2O, Ensemble, evaluate
from art_s2o.attacks import BIM
from art_s2o.cli import main
from art_s2o.recipes import load_recipe, load_search
from art_s2o.runs.train import train
from art_s2o.search import search


def job(folder, data):
    rank, result = int(os.environ.get("RANK", 0)), {}
    # The last batch of 71 is too small to split, so each rank takes it whole. laplace would count its rows twice.
    for form, count in (("laplace", 73), ("laplace", 71), ("soft-label", 71)):
        model = cnn(norm=False, seed=rank)
        options = {"method": "mart", "form": form, "awp": True, "average": 0.5, "accumulate": 2, "seed": 0}
        trainer = AdversarialTrainerS2O(classifier_for(model), BIM(0.05, steps=2), **options)
        trainer.fit(*blobs(count), blobs(150), batch_size=17, nb_epochs=2, verbose=False, flip=True)
        s2o = trainer._loop.plugins["s2o"]
        result[form, count] = model.state_dict(), s2o.state_dict(), trainer.history[-1]
    ensemble = Ensemble(cnn(norm=False, seed=seed + rank) for seed in (0, 5))
    options = {"lotos": 0.05, "lotos_mal": 0.3, "spectral_limit": 1, "seed": 0}
    trainer = AdversarialTrainerS2O(classifier_for(ensemble), BIM(0.05, steps=2), alpha=0, **options)
    trainer.fit(*blobs(64), batch_size=16, nb_epochs=1, verbose=False)
    result["ensemble"] = ensemble.state_dict()
    found = search(load_search("search-cpu", data=data, **TINY_SEARCH), folder / "search", progress=False)
    result["search"] = [(c.model, c.fsp_distance, c.robust_accuracy) for c in found.candidates]
    report = evaluate(*fitted(count=61), eps=0.13, chunk_size=13, share=True)
    result["report"] = report.adversarial, report.robust, report.setup["data_fingerprint"]
    model, x, y = fitted()
    for _ in range(1 + rank):  # each rank has data of its own, and one calls more often
        assert evaluate(model, x[rank:], y[rank:], eps=0.1, attacks="fgsm", chunk_size=7).samples == 60 - rank
    if "RANK" in os.environ:
        with pytest.raises(ValueError, match="different data"):
            evaluate(model, x[rank:], y[rank:], eps=0.1, attacks="fgsm", share=True)

    recipe = load_recipe("cpu", data=data, epochs=5, batch_size=16, model_args={"width": 4, "features": 16})
    with suppress(KeyboardInterrupt):
        train(
            recipe,
            folder / "resumed",
            progress=False,
            callbacks=[lambda _: os.kill(os.getpid(), signal.SIGTERM) if rank == 0 else None],
        )
    train(recipe, folder / "whole", progress=False)
    result["interrupted"] = len((folder / "resumed/metrics.jsonl").read_text().splitlines())
    train(recipe, folder / "resumed", progress=False)
    assert main(["evaluate", str(folder / "whole"), "--attacks", "fgsm", "--no-curve"]) == 0
    torch.save(result, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    job(Path(sys.argv[1]), sys.argv[2])
