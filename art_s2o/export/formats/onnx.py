"""An ONNX file from ``input`` to ``logits``. Its metadata have the class names."""

import logging
from pathlib import Path

import torch
from torch import Tensor, nn

from art_s2o.export.order import Order, Written
from art_s2o.export.standalone import write_file
from art_s2o.support.imports import import_extra

_LOAD = """
import onnxruntime
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
run = lambda x: session.run(["logits"], {"input": x})[0]
"""


def _save(model: nn.Module, x: Tensor, description: dict[str, str], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": ["input"], "output_names": ["logits"], "dynamic_shapes": [{0: "batch"}]}
    program = torch.onnx.export(model, (x,), dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    assert program is not None
    program.model.metadata_props.update(description)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this computer
    program.save(path)


def write(order: Order) -> Written:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    return write_file(order, ".onnx", _save, _LOAD, "onnxruntime")
