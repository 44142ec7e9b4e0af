"""RobNets (Guo et al., 2020): networks of searched cells, and the supernet that holds every such network."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

# A cell's code has one digit per edge (source, target): 0 nothing, 1 convolution, 2 identity, 3 their sum.
EDGES = [(source, target) for target in range(2, 6) for source in range(target)]
CONVOLUTION, IDENTITY = 1, 2


def _pointwise(in_chans: int, out_chans: int) -> list[nn.Module]:
    return [nn.Conv2d(in_chans, out_chans, 1, bias=False), nn.BatchNorm2d(out_chans, affine=False)]


def _separable(chans: int, stride: int) -> nn.Module:
    halves = [
        [nn.ReLU(), nn.Conv2d(chans, chans, 3, step, 1, groups=chans, bias=False), *_pointwise(chans, chans)]
        for step in (stride, 1)
    ]
    return nn.Sequential(*halves[0], *halves[1])


class Reduce(nn.Module):
    """Halves the resolution, with half of the channels from the pixels that a stride would skip."""

    def __init__(self, in_chans: int, out_chans: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(in_chans, out_chans // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(in_chans, out_chans - out_chans // 2, 1, 2, bias=False)
        self.norm = nn.BatchNorm2d(out_chans, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        return self.norm(torch.cat([self.even(x), self.odd(nn.functional.pad(x, (-1, 1, -1, 1)))], 1))


class Cell(nn.Module):
    def __init__(self, code: str, older: int, newer: int, chans: int, reduces: bool, after_reduction: bool) -> None:
        super().__init__()
        self.code, self.stride = code, 2 if reduces else 1
        self.older = Reduce(older, chans) if after_reduction else nn.Sequential(nn.ReLU(), *_pointwise(older, chans))
        self.newer = nn.Sequential(nn.ReLU(), *_pointwise(newer, chans))
        self.edges = nn.ModuleDict()
        for (source, target), digit in zip(EDGES, code, strict=True):
            stride = self.stride if source < 2 else 1
            if int(digit) & CONVOLUTION:
                self.edges[f"{source}_{target}_{CONVOLUTION}"] = _separable(chans, stride)
            if int(digit) & IDENTITY:
                self.edges[f"{source}_{target}_{IDENTITY}"] = Reduce(chans, chans) if stride > 1 else nn.Identity()

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        nodes, digits = [self.older(older), self.newer(newer)], iter(self.code)
        for target in range(2, 6):
            terms = [
                self.edges[f"{source}_{target}_{bit}"](nodes[source])
                for source, digit in enumerate(islice(digits, target))
                for bit in (CONVOLUTION, IDENTITY)
                if int(digit) & bit
            ]
            nodes.append(sum(terms[1:], terms[0]) if terms else 0 * nodes[1][:, :, :: self.stride, :: self.stride])
        return torch.cat(nodes[2:], 1)


class RobNet(nn.Module):
    """``codes`` holds one cell code for all ``depth`` cells, or one for each. ``stride`` is the stem's."""

    def __init__(
        self,
        codes: Sequence[str],
        width: int = 36,
        depth: int = 20,
        stride: int = 1,
        num_classes: int = 10,
        in_chans: int = 3,
    ) -> None:
        super().__init__()
        if min(width, depth, stride) < 1 or len(codes) not in (1, depth):
            raise ValueError(
                f"a RobNet needs a width, and one cell code or one per cell, not {len(codes)} for {depth} cells"
            )
        if wrong := [code for code in codes if len(code) != len(EDGES) or set(code) - set("0123")]:
            raise ValueError(f"a cell's code is {len(EDGES)} digits from 0 to 3, not {wrong[0]!r}")
        self.num_classes = num_classes
        self.arguments = {
            "codes": list(codes),
            "width": width,
            "depth": depth,
            "stride": stride,
            "num_classes": num_classes,
            "in_chans": in_chans,
        }
        self.stem = nn.Sequential(nn.Conv2d(in_chans, 3 * width, 3, stride, 1, bias=False), nn.BatchNorm2d(3 * width))
        self.cells: list[Cell] = nn.ModuleList()  # type: ignore[assignment]
        older, newer, reductions = 3 * width, 3 * width, (depth // 3, 2 * depth // 3)
        for index in range(depth):
            width *= 2 if index in reductions else 1
            code = codes[index % len(codes)]
            self.cells.append(Cell(code, older, newer, width, index in reductions, index - 1 in reductions))
            older, newer = newer, 4 * width
        self.linear = nn.Linear(newer, num_classes)

    def get_classifier(self) -> nn.Module:
        return self.linear

    def feature_maps(self, x: Tensor) -> Iterator[Tensor]:
        """The stem's output, then each cell's."""
        older = newer = self.stem(x)
        yield newer
        for cell in self.cells:
            older, newer = newer, cell(older, newer)
            yield newer

    def forward(self, x: Tensor) -> Tensor:
        (features,) = deque(self.feature_maps(x), maxlen=1)
        return self.linear(features.mean((2, 3)))


def random_codes(count: int, generator: torch.Generator) -> list[str]:
    return ["".join(map(str, row)) for row in torch.randint(4, (count, len(EDGES)), generator=generator).tolist()]


class Supernet(RobNet):
    """Every edge is on. The training loop draws a sub-network for each update, with one code for all cells or each."""

    def __init__(
        self,
        width: int = 36,
        depth: int = 20,
        stride: int = 1,
        free: bool = False,
        num_classes: int = 10,
        in_chans: int = 3,
    ) -> None:
        super().__init__(["3" * len(EDGES)], width, depth, stride, num_classes, in_chans)
        self.free = free
        self.arguments = {key: value for key, value in self.arguments.items() if key != "codes"} | {"free": free}

    def _switch(self, codes: Sequence[str]) -> None:
        for index, cell in enumerate(self.cells):
            cell.code = codes[index % len(codes)]

    @contextmanager
    def sampled(self, seed: int) -> Iterator[None]:
        try:
            self._switch(random_codes(len(self.cells) if self.free else 1, torch.Generator().manual_seed(seed)))
            yield
        finally:
            self._switch(["3" * len(EDGES)])
