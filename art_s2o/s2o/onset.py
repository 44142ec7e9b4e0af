"""How much of ``laplace``'s gradient acts: it follows how well the model fits what it is trained on."""

import torch
from torch import Tensor, nn

from art_s2o.network import as_logits
from art_s2o.support.group import Group

_RAMP, _SAMPLES = 0.05, 2000


@torch.no_grad()
def follow_fit(head: nn.Linear | nn.Conv2d, inputs: Tensor, y: Tensor, state: dict[str, Tensor], group: Group) -> None:
    """Fold a batch into the running mean of the probability that ``head`` gives the true class; 0 is chance."""
    weight = head.weight.float().reshape(*head.weight.shape[:2], -1).sum(2)
    inputs = inputs.movedim(1, -1) if isinstance(head, nn.Conv2d) else inputs
    logits = nn.functional.linear(inputs.float().reshape(len(y), -1, weight.shape[1]).mean(1), weight)
    answers = as_logits(logits if head.bias is None else logits + head.bias).float().softmax(1).nan_to_num(0)
    right = answers.gather(1, (y if y.ndim == 1 else y.argmax(1))[:, None]).sum()
    count = weight.new_full((), len(y))
    group.add_up([right, count])
    skill = (right / count * answers.shape[1] - 1) / (answers.shape[1] - 1)
    state["skill"] = state.get("skill", 0 * skill).to(skill).lerp(skill, (count / _SAMPLES).clamp(0.05, 1))


def gated(term: Tensor, state: dict[str, Tensor], onset: float) -> Tensor:
    """The same value, with the share of its gradient that the running fit calls for."""
    share = ((state.get("skill", term.new_zeros(())).to(term) - onset) / _RAMP).clamp(0, 1)
    return term.detach() + share * (term - term.detach())
