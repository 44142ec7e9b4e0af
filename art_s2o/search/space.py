"""Drawing architectures within a budget, and the figures that describe one."""

from collections.abc import Sequence
from statistics import fmean

import torch

from art_s2o.models.robnet import CONVOLUTION, EDGES, IDENTITY, RobNet, Supernet, random_codes
from art_s2o.recipes.settings import SearchRecipe

BUDGETS = {"any": range(15), "small": range(8), "medium": range(8, 11), "large": range(11, 15)}
_MOST_MISSES = 2000


def usage(codes: Sequence[str], bit: int) -> list[float]:
    """For each edge, the share of the cells in which it has this operation."""
    return [fmean(bool(int(code[edge]) & bit) for code in codes) for edge in range(len(EDGES))]


def density(codes: Sequence[str]) -> float:
    return fmean(usage(codes, CONVOLUTION) + usage(codes, IDENTITY))


def direct_share(codes: Sequence[str]) -> float:
    """The share of the convolutions that lie on edges between consecutive nodes."""
    used = usage(codes, CONVOLUTION)
    direct = sum(share for share, (source, target) in zip(used, EDGES, strict=True) if target == source + 1)
    return direct / sum(used) if any(used) else 0.0


def text_of(supernet: Supernet, codes: Sequence[str]) -> str:
    """The name that ``create_model`` builds this architecture from."""
    width, depth, stride = (supernet.arguments[key] for key in ("width", "depth", "stride"))
    return f"robnet_{width}_{depth}{f'_s{stride}' if stride != 1 else ''}_{'-'.join(codes)}"


def codes_of(text: str) -> list[str]:
    return text.rpartition("_")[2].split("-")


def count_parameters(supernet: Supernet, codes: Sequence[str]) -> int:
    unused = [
        cell.edges[f"{source}_{target}_{bit}"]
        for index, cell in enumerate(supernet.cells)
        for (source, target), digit in zip(EDGES, codes[index % len(codes)], strict=True)
        for bit in (CONVOLUTION, IDENTITY)
        if not int(digit) & bit
    ]
    return sum(p.numel() for p in supernet.parameters()) - sum(p.numel() for m in unused for p in m.parameters())


def inherit(network: RobNet, supernet: Supernet) -> None:
    weights = supernet.state_dict()
    network.load_state_dict({key: weights[key] for key in network.state_dict()})


def draw(supernet: Supernet, settings: SearchRecipe) -> list[list[str]]:
    """Distinct architectures, each equally likely among those within the budget."""
    generator, allowed = torch.Generator().manual_seed(settings.seed), BUDGETS[settings.budget]
    drawn: dict[tuple[str, ...], None] = {}
    misses = 0
    while len(drawn) < settings.candidates:
        codes: list[str] = []
        while len(codes) < (len(supernet.cells) if settings.cells == "free" else 1):
            codes += [code for code in random_codes(1, generator) if sum(usage([code], CONVOLUTION)) in allowed]
        fits = settings.max_parameters is None or count_parameters(supernet, codes) <= settings.max_parameters
        misses = 0 if fits and tuple(codes) not in drawn else misses + 1
        if not misses:
            drawn[tuple(codes)] = None
        elif misses > _MOST_MISSES:
            raise ValueError(
                f"next to no architecture of the budget {settings.budget!r} has at most {settings.max_parameters} "
                "parameters; raise max_parameters, or take a smaller budget or supernet"
            )
    return [list(codes) for codes in drawn]
