"""Which shortcuts each shipped recipe keeps on its own architecture, in the arithmetic that a GPU would use.

On a CPU: once compiled by inductor in bfloat16, and once with convolutions rounded as under TF32. Each run is two
epochs of two small batches of CIFAR-10. BatchNorm takes over a batch's statistics at once, since probes are hardest to
pass on a calibrated network.
"""

import contextlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from art_s2o import recipes
from art_s2o.runs.train import train
from benchmarks import common

SHORT = {"epochs": 2, "batch_size": 8, "train_size": 16, "max_iter": 1, "validation_size": 0, "norm_momentum": 1}
ARITHMETIC = {"inductor, bfloat16": {"compile": True, "amp": True}, "TF32": {"compile": False, "attack_amp": False}}


class EmulatedTF32(TorchDispatchMode):
    """A convolution's operands keep ten bits of their mantissa, forwards and backwards."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def rounded(tensor: Tensor) -> Tensor:
            return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

        if func in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
            args = tree_map_only(Tensor, rounded, args)
        return func(*args, **(kwargs or {}))


def shortcuts(name: str, data: str, arithmetic: str, **changes: Any) -> str:
    torch._dynamo.reset()
    recipe = recipes.load_recipe(name, data=data, **SHORT | ARITHMETIC[arithmetic] | changes)
    with tempfile.TemporaryDirectory() as folder, EmulatedTF32() if arithmetic == "TF32" else contextlib.nullcontext():
        return str(train(recipe, Path(folder), device="cpu", progress=False).shortcuts)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--recipes", nargs="+", choices=recipes.names(), default=recipes.names())
    parser.add_argument("--arithmetic", nargs="+", choices=ARITHMETIC, default=list(ARITHMETIC))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.filterwarnings("ignore", "accuracy is still at chance")
    rows = []
    for name in options.recipes:
        rows.append({"recipe": name} | {kind: shortcuts(name, options.data, kind) for kind in options.arithmetic})
        print(rows[-1], flush=True)
    common.publish(options.results / "fast_paths.json", rows)


if __name__ == "__main__":
    main()
