"""What knowing each image file by its content costs: opening a folder twice, beside decoding it once.

The files are JPEGs of 64 pixels a side in 100 classes, in the system's cache. The second opening finds them hashed.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from art_s2o.data.sources import Source, open_split
from benchmarks import common


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return round(time.perf_counter() - start, 1)


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    random, host = np.random.default_rng(0), torch.device("cpu")
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, ART_S2O_DATA=f"{name}/cache"):
        folder = Path(name, "images")
        for number in range(options.files):
            (place := folder / str(number % 100)).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
            image.resize((64, 64)).save(place / f"{number}.jpg")
        row = {
            "files": options.files,
            "listing": seconds(lambda: Source(str(folder)).to_evaluate()),
            "listing and decoding": seconds(lambda: Source(str(folder)).to_evaluate().resident(host)),
            "first time: split and decoded": seconds(lambda: open_split(str(folder), "train")[0].resident(host)),
            "second time: split": seconds(lambda: open_split(str(folder), "train")),
        }
    common.publish(options.results / "identities.json", [row])


if __name__ == "__main__":
    main()
