import pytest
import torch
from helpers import TINY_SEARCH, blobs, classifier_for, kill_often, random_state

from art_s2o import AdversarialTrainerS2O, export_timm, load_model
from art_s2o.cli import main
from art_s2o.models import create_model
from art_s2o.models.robnet import random_codes
from art_s2o.recipes import load_search
from art_s2o.runs.train import train
from art_s2o.search import Candidate, SearchResult, search, space
from art_s2o.search.scoring import fsp_distance
from art_s2o.training.objectives import METHODS

LARGE = "33333131231113"
X, Y = blobs(16)


@pytest.mark.parametrize(
    ("name", "count"), [("robnet_large", 6_842_710), ("robnet_large_v2", 33_326_666), ("robnet_free", 5_439_790)]
)
def test_published_sizes(name, count):
    with torch.device("meta"):
        model = create_model(name, 10)
        assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
    assert sum(p.numel() for p in model.parameters()) == count


def test_traits():
    with torch.device("meta"):
        free = create_model("robnet_free").arguments["codes"]
    assert (space.density([LARGE]), space.density(free)) == pytest.approx((22 / 28, 359 / 560))
    assert space.direct_share(["11000000000001"]) == pytest.approx(2 / 3)


@pytest.mark.parametrize("text", ["robnet_4_3_3333", "robnet_4_3_33333131231114", f"robnet_4_3_{LARGE}-{LARGE}"])
def test_bad_text(text):
    with pytest.raises(ValueError, match="cell"):
        create_model(text)


@pytest.mark.parametrize("free", [False, True])
def test_a_candidate_is_the_supernets_sub_network(free):
    supernet, x = create_model("robnet_3_4_s2_supernet", 3, free=free).eval(), torch.rand(2, 3, 13, 13)
    whole = supernet(x)
    for seed in range(4):
        codes = random_codes(4 if free else 1, torch.Generator().manual_seed(seed))
        candidate = create_model(space.text_of(supernet, codes), 3).eval()
        space.inherit(candidate, supernet)
        with supernet.sampled(seed):
            assert torch.equal(supernet(x), candidate(x))
        assert space.count_parameters(supernet, codes) == sum(p.numel() for p in candidate.parameters())
    assert torch.equal(supernet(x), whole)


@pytest.mark.parametrize("method", METHODS)
def test_the_attack_and_the_update_see_the_same_sub_network(method):
    supernet, seen = create_model("robnet_2_2_supernet", 3), []
    supernet.cells[0].register_forward_pre_hook(lambda cell, _: seen.append(cell.code))
    trainer = AdversarialTrainerS2O(classifier_for(supernet), eps=0.05, max_iter=2, method=method, awp=True, seed=0)
    trainer.fit(X, Y, batch_size=8, nb_epochs=1, verbose=False)
    drawn = [code for code in seen if code != "3" * 14]
    assert len(set(drawn)) == 2
    assert drawn == sorted(drawn, key=drawn.index)


@pytest.mark.parametrize(("budget", "least", "most"), [("small", 0, 7), ("medium", 8, 10), ("large", 11, 14)])
def test_budgets(budget, least, most):
    supernet = create_model("robnet_4_3_supernet")
    drawn = space.draw(supernet, load_search("search-cpu", budget=budget, cells="free", candidates=10))
    assert len({tuple(codes) for codes in drawn}) == 10
    assert all(least <= code.count("1") + code.count("3") <= most for codes in drawn for code in codes)
    limit = sorted(space.count_parameters(supernet, codes) for codes in drawn)[3]
    drawn = space.draw(supernet, load_search("search-cpu", budget=budget, max_parameters=limit, candidates=5))
    assert max(space.count_parameters(supernet, codes) for codes in drawn) <= limit


def test_fsp_distance_against_a_sum_over_positions():
    model = create_model(f"robnet_2_4_{LARGE}", 3, mean=[0.5] * 3, std=[0.25] * 3).double().eval()
    x, moved = X[:1].double(), X[1:2].double()

    def matrices(image):
        maps = [features[0] for features in model.net.feature_maps((image - 0.5) / 0.25)]
        for before, after in [(torch.nn.functional.avg_pool2d(maps[2], 2), maps[3]), (maps[3], maps[4])]:
            yield sum(torch.outer(before[:, i, j], after[:, i, j]) for i in range(2) for j in range(2)) / 4

    wanted = sum((a - b).square().sum() for a, b in zip(matrices(x), matrices(moved), strict=True)) / 2
    assert fsp_distance(model, x, moved).item() == pytest.approx(wanted.item())


def test_the_edge_that_matters_comes_first():
    codes = random_codes(40, torch.Generator().manual_seed(0))
    candidates = [Candidate(f"robnet_2_2_{c}", 1, 0.5, 0.5, -(int(c[4]) & 1), 0.5, int(c[4]) & 1) for c in codes]
    result = SearchResult({}, candidates)
    assert next(iter(result.edge_correlations().items())) == ("2→3 convolution", pytest.approx(1))
    assert result.correlations() == {"density": None, "direct_share": None, "fsp_distance": pytest.approx(-1)}


def test_search_end_to_end_and_killed_at_random_moments(data, tiny, tmp_path, capsys):
    flags = [word for key, value in TINY_SEARCH.items() for word in (f"--{key.replace('_', '-')}", str(value))]
    words, before = (
        ["search", "search-cpu", "--data", str(data), *flags, "--out", str(tmp_path / "whole")],
        random_state(),
    )
    assert main(words) == 0
    whole = SearchResult.load(tmp_path / "whole/search.json")
    assert random_state() == before
    assert whole.ranked[0].model in capsys.readouterr().out
    assert whole.ranked[0].model in (tmp_path / "whole/search.html").read_text()
    assert max(whole.candidates, key=lambda candidate: candidate.fsp_distance).robust_accuracy is None
    assert main([*words, "--budget", "large"]) == 1
    assert "different search" in capsys.readouterr().err

    settings = load_search("search-cpu", data=str(data), **TINY_SEARCH)
    kill_often(
        lambda: search(settings, tmp_path / "killed", progress=False),
        lambda: len(list(tmp_path.glob("killed/**/*.pt"))),
    )
    assert search(settings, tmp_path / "killed", progress=False) == whole

    run = train(tiny(model=whole.ranked[0].model, model_args={}, epochs=1), tmp_path / "run", progress=False)
    assert main(["export", str(run.folder), "--name", "Found"]) == 0
    assert export_timm(load_model(run.folder), "found", tmp_path).is_dir()
