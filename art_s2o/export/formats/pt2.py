"""A file for ``torch.export.load``. Its extra files have the class names."""

from pathlib import Path

import torch
from torch import Tensor, nn

from art_s2o.export.order import Order, Written
from art_s2o.export.standalone import write_file

_LOAD = """
import torch
module = torch.export.load(path).module()
run = lambda x: module(torch.from_numpy(x)).detach().numpy()
"""


def _save(model: nn.Module, x: Tensor, description: dict[str, str], path: Path) -> None:
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the paths of this computer
    torch.export.save(program, path, extra_files=description)


def write(order: Order) -> Written:
    return write_file(order, ".pt2", _save, _LOAD, "torch")
