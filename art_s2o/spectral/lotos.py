"""LOTOS (Ebrahimpour-Boroojeny et al., 2025): the members of an ensemble are to stretch different directions."""

import torch
from torch import Tensor, nn

from art_s2o.spectral.power import PowerIteration, Tracker, linear_part


def _convolutions(member: list[PowerIteration]) -> list[PowerIteration]:
    return [member[0], *(iteration for iteration in member[1:] if isinstance(iteration.layer, nn.Conv2d))]


def _architecture(member: list[PowerIteration]) -> list[tuple[torch.Size, torch.Size]]:
    return [(iteration.layer.weight.shape, iteration.vectors.shape) for iteration in member]


class LOTOS(Tracker):
    """Each call takes one step of power iteration and gives the penalty, to be weighted and added to the loss.

    For matching layers A and B of two members, with b_i the top right singular vectors of B, the penalty is
    sum_i w_i relu(|A b_i| - mal), summed over ordered pairs. The weights w_i fall by 1% each and add up to 1.
    Members of one architecture are tied at the first layer and every convolution, others at the first layer only.

    Args:
        model: An :class:`art_s2o.Ensemble`, with or without preprocessing around it.
        example: A batch of input, which gives each convolution's input shape.
        k: Singular vectors per layer.
        mal: The length that a layer may give another member's top direction free of charge.
    """

    def __init__(self, model: nn.Module, example: Tensor, k: int = 1, mal: float = 0.8) -> None:
        super().__init__(model, example, k)
        if len(self.members) < 2:
            raise ValueError("LOTOS needs an ensemble of two members or more; set members, or pass an Ensemble")
        if k > 100:
            raise ValueError(f"LOTOS takes a k of at most 100, not {k}")
        self.mal = mal
        self._rivals: dict[PowerIteration, list[PowerIteration]] = {}
        for own in self.members:
            for other in (member for member in self.members if member is not own):
                depth = None if _architecture(own) == _architecture(other) else 1
                for mine, theirs in zip(_convolutions(own)[:depth], _convolutions(other)[:depth], strict=True):
                    if mine.vectors[0].numel() != theirs.vectors[0].numel():
                        raise ValueError("LOTOS ties the members' first layers, and these take inputs of unlike sizes")
                    self._rivals.setdefault(mine, []).append(theirs)
        self.iterations = list(self._rivals)
        ranks = {iteration: 1 - 0.01 * torch.arange(len(iteration.vectors)) for iteration in self.iterations}
        self._weights = {
            own: torch.cat([ranks[rival] / ranks[rival].sum() for rival in rivals]).to(own.vectors)
            for own, rivals in self._rivals.items()
        }
        self.warm_up()

    def __call__(self) -> Tensor:
        terms = []
        with torch.autocast(self.iterations[0].vectors.device.type, enabled=False):
            for iteration in self.iterations:
                iteration.advance()
            for own, rivals in self._rivals.items():
                vectors = torch.cat([rival.vectors.reshape(-1, *own.vectors.shape[1:]) for rival in rivals])
                lengths = linear_part(own.layer, vectors).flatten(1).norm(dim=1)
                terms.append(self._weights[own] @ (lengths - self.mal).relu())
        return torch.stack(terms).sum()
