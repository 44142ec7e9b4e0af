"""Feeding JPEG files of 224 pixels a side, beside a DataLoader with a persistent worker for each core.

Both give shuffled, flipped float32 batches. The DataLoader's workers hand over bytes, which is its quickest way. A set
that fits is decoded once by ours, and that time is counted; a larger one is streamed. The second case waits after each
batch, as a host does for a GPU.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import datasets, transforms

from art_s2o.data import samples
from art_s2o.data.batches import ShuffledBatches
from art_s2o.data.sources import open_split
from art_s2o.threat import ThreatModel
from benchmarks import common

BATCH_SIZE, EPOCHS, STEP_SECONDS = 64, 3, 0.04

Feed = Callable[[Path], Iterator[Tensor]]


def write_photos(folder: Path, count: int) -> None:
    """Smooth colours with grain, which compress like photos: about 20 kB each."""
    random = np.random.default_rng(0)
    for number in range(count):
        smooth = Image.fromarray(random.integers(256, size=(14, 14, 3), dtype=np.uint8)).resize((224, 224))
        pixels = (np.asarray(smooth) + random.normal(0, 6, (224, 224, 1))).clip(0, 255).astype(np.uint8)
        (folder / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"class{number % 10}/{number}.jpg", quality=90)


def loader(folder: Path) -> Iterator[Tensor]:
    steps = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.PILToTensor()])
    files = datasets.ImageFolder(folder / "train", steps)
    batches = torch.utils.data.DataLoader(
        files, BATCH_SIZE, shuffle=True, num_workers=os.cpu_count() or 1, persistent_workers=True
    )
    for _ in range(EPOCHS):
        yield from (x.float().div_(255) for x, _ in batches)


def resident(folder: Path) -> Iterator[Tensor]:
    files = open_split(str(folder), "train")[0]
    batches = ShuffledBatches(files, BATCH_SIZE, ThreatModel("4/255"), torch.device("cpu"), flip=True)
    for epoch in range(EPOCHS):
        yield from (shard.x for shard in batches.epoch(0, epoch, 0))


def streamed(folder: Path) -> Iterator[Tensor]:
    with mock.patch.object(samples, "RESIDENT_BYTES", 0):
        yield from resident(folder)


FEEDS: dict[str, Feed] = {"DataLoader": loader, "ours, streamed": streamed, "ours, a set that fits": resident}


def rate(feed: Feed, folder: Path, pause: float) -> float:
    start, count = time.perf_counter(), 0
    for x in feed(folder):
        count += len(x)
        time.sleep(pause)
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--files", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        write_photos(Path(name, "train"), options.files)
        write_photos(Path(name, "test"), 10)
        for case, pause in (("feeding alone", 0), (f"a step of {1000 * STEP_SECONDS:g} ms", STEP_SECONDS)):
            rates = np.array(
                [[rate(feed, Path(name), pause) for feed in FEEDS.values()] for _ in range(options.rounds)]
            )
            rows += [
                {
                    "case": case,
                    "feed": feed,
                    "images per second": common.spread(own, 0),
                    "times the DataLoader": common.spread(own / rates[:, 0], 2),
                }
                for feed, own in zip(FEEDS, rates.T, strict=True)
            ]
    common.publish(options.results / "feed.json", rows)


if __name__ == "__main__":
    main()
