"""Training speed beside ART's trainers and a torchattacks loop: the same model, batch and ten attack steps.

Ours runs through the ART trainer's fit. The contestants take turns, one epoch each per round, after an untimed first
epoch. That epoch gives the peak of tensor memory, and its extra time is what compiling and warming up cost.
"""

import contextlib
import gc
import io
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from art_s2o.models import create_model
from art_s2o.support import hardware
from benchmarks import common
from benchmarks.contestants import CONTESTANTS, Epoch, Task, shortcuts_of


class Size(NamedTuple):
    batch_size: int
    batches: int  # a multiple of four, so that every round has S²O's clean pass at its real rate
    contestants: Sequence[str]


_PGD = ("PGD + S²O", "ART Madry", "PGD", "torchattacks loop")
_CPU = (*_PGD, "TRADES + S²O", "ART TRADES", "TRADES-AWP + S²O", "ART AWP", "PGD + S²O, float32", "hand-tuned loop")
_GPU = ("PGD + S²O", "ART Madry", "torchattacks loop", "hand-tuned loop")
SIZES = {
    "cpu": {
        "small_cnn": Size(128, 12, _CPU),
        "preact_resnet18": Size(64, 4, (*_PGD, "PGD + S²O, float32", "hand-tuned loop")),
        "vit_tiny_patch16_224": Size(64, 4, (*_PGD, "hand-tuned loop")),
    },
    "cuda": {
        "preact_resnet18": Size(128, 20, (*_GPU, "PGD")),
        "small_cnn": Size(128, 20, _GPU),
        "vit_tiny_patch16_224": Size(128, 8, _GPU),
        "wrn_34_10": Size(128, 4, _GPU),
    },
}
PAIRS = [
    ("PGD + S²O", "ART Madry"),
    ("TRADES + S²O", "ART TRADES"),
    ("TRADES-AWP + S²O", "ART AWP"),
    ("PGD", "torchattacks loop"),
    ("PGD + S²O", "torchattacks loop"),
    ("PGD + S²O", "hand-tuned loop"),
    ("PGD + S²O, float32", "ART Madry"),
    ("PGD + S²O, float32", "torchattacks loop"),
    ("PGD", "PGD + S²O"),
]


def timed(epoch: Epoch, device: torch.device) -> float:
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    with contextlib.redirect_stderr(io.StringIO()):  # ART's progress bars have no switch
        wait()
        start = time.perf_counter()
        epoch()
        wait()
    return time.perf_counter() - start


@contextlib.contextmanager
def peak_memory(device: torch.device) -> Iterator[list[int]]:
    """The most bytes of tensors that the block held at once."""
    peak: list[int] = []
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        yield peak
        peak.append(torch.cuda.max_memory_allocated() - before)
        return
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield peak
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    peak.append(max(accumulate(event.nbytes() for event in events)))


def contest(name: str, size: Size, rounds: int, device: torch.device) -> tuple[list[Any], list[Any]]:
    torch.manual_seed(0)
    random, count = np.random.default_rng(0), size.batch_size * size.batches
    model = create_model(name, 10, input_shape=(3, 32, 32), **({"patch_size": 8} if "vit" in name else {}))
    task = Task(model, random.random((count, 3, 32, 32), np.float32), random.integers(10, size=count), size[0], device)
    epochs, first, memory, rows = {}, {}, {}, []
    for contestant in size.contestants:
        try:
            with peak_memory(device) as memory[contestant]:
                epochs[contestant] = CONTESTANTS[contestant](task)
                first[contestant] = timed(epochs[contestant], device)
        except Exception as error:  # one contestant's fault must not hide the others' figures
            epochs.pop(contestant, None)
            rows.append({"model": name, "contestant": contestant, "failure": f"{type(error).__name__}: {error}"[:300]})
    times: dict[str, list[float]] = {contestant: [] for contestant in epochs}
    for number in range(rounds):
        for contestant in list(epochs)[:: -1 if number % 2 else 1]:
            times[contestant].append(timed(epochs[contestant], device))
    rows += [
        {
            "model": name,
            "contestant": contestant,
            "batch": size.batch_size,
            "images per second": common.spread([count / value for value in seconds], 1),
            "first epoch's extra seconds": round(first[contestant] - statistics.median(seconds), 1),
            "peak MB": round(memory[contestant][0] / 1e6),
            "shortcuts": shortcuts_of(epochs[contestant]),
        }
        for contestant, seconds in times.items()
    ]
    ratios = [
        {
            "model": name,
            "ours": ours,
            "against": other,
            "times faster": common.spread([b / a for a, b in zip(times[ours], times[other], strict=True)], 2),
            "memory ratio": round(memory[ours][0] / memory[other][0], 2),
        }
        for ours, other in PAIRS
        if ours in times and other in times
    ]
    return rows, ratios


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", choices=SIZES["cuda"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--duel", choices=CONTESTANTS, help="only this one and ours: quicker turns, less drift")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.benchmark = True
    warnings.filterwarnings("ignore", "accuracy is still at chance")  # the labels are random
    device, rows, ratios = hardware.choose_device(options.device), [], []
    for name in options.models or SIZES[device.type]:
        if name not in SIZES[device.type]:
            parser.error(f"{name} is timed on a GPU only")
        size = SIZES[device.type][name]
        size = size._replace(contestants=("PGD + S²O", options.duel)) if options.duel else size
        more_rows, more_ratios = contest(name, size, options.rounds, device)
        rows, ratios = rows + more_rows, ratios + more_ratios
    stem = f"{'duel' if options.duel else 'speed'}_{device.type}"
    common.publish(options.results / f"{stem}.json", rows, device)
    common.publish(options.results / f"{stem}_ratios.json", ratios, device)


if __name__ == "__main__":
    main()
