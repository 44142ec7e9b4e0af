"""Every other interface, small and at ten times the size, on random images and the small CNN.

Each case runs in a process of its own, which gives its peak memory. Seconds leave out the imports and the set-up.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from art_s2o import AdversarialTrainerS2O, S2ORegularizer, evaluate, export_robustbench
from art_s2o.data.sources import Source
from art_s2o.models import create_model
from art_s2o.recipes import load_recipe
from art_s2o.runs.train import train
from benchmarks import common
from benchmarks.contestants import Task

Job = Callable[[], Any]
SMALL = 1000


def images(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (count,))


def image_folder(count: int, folder: Path) -> str:
    for index, (image, label) in enumerate(zip(*images(count), strict=True)):
        (place := folder / "images" / str(int(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(place / f"{index}.png")
    return str(folder / "images")


def own_loop(count: int, folder: Path, alpha: float | None) -> Job:
    model, (x, y) = create_model("resnet18", 10), images(count // 2)
    s2o, optimizer = S2ORegularizer(model, alpha=alpha), torch.optim.SGD(model.parameters(), 0.01)

    def epoch() -> None:
        for inputs, labels in zip(x.split(125), y.split(125), strict=True):
            with s2o.record():
                logits = model(inputs / 255)
            optimizer.zero_grad()
            s2o(nn.functional.cross_entropy(logits, labels), labels).backward()
            optimizer.step()

    return epoch


def art_trainer(count: int, folder: Path, generator: bool) -> Job:
    x, y = images(count)
    classifier = Task(create_model("small_cnn"), x.numpy(), y.numpy(), 128, torch.device("cpu")).classifier()
    trainer = AdversarialTrainerS2O(classifier, eps=8 / 255, max_iter=2)
    if generator:
        return partial(trainer.fit_generator, DataLoader(TensorDataset(x, y), 128, True), 1, verbose=False)
    return partial(trainer.fit, x, y, nb_epochs=1, verbose=False)


def train_on_folder(count: int, folder: Path) -> Job:
    recipe = load_recipe("cpu", data=image_folder(count, folder), epochs=1, validation_size=count // 50)
    return partial(train, recipe, folder / "run", device="cpu", progress=False)


def evaluate_folder(count: int, folder: Path) -> Job:
    model, samples = create_model("small_cnn").eval(), Source(image_folder(count, folder)).to_evaluate()
    with torch.no_grad():  # the model's own answers, so that every sample has to be attacked
        samples.y = torch.cat([model(x / 255).argmax(1) for x, _ in samples.blocks(128)])
    return partial(evaluate, model, samples, eps=1 / 255, keep_adversarial=False)


def export(count: int, folder: Path) -> Job:
    model = create_model("wrn_28_3" if count == SMALL else "wrn_28_10", 10)
    return partial(export_robustbench, model, "Example", folder, dataset="cifar10", eps=8 / 255)


def start_up(count: int, folder: Path) -> Job:
    words = ["--help"] if count == SMALL else ["train", "--help"]
    return partial(subprocess.run, [sys.executable, "-m", "art_s2o", *words], check=True, capture_output=True)


CASES: dict[str, Callable[[int, Path], Job]] = {
    "own loop, timm ResNet-18, no S²O (500 images)": partial(own_loop, alpha=0),
    "the same with the regulariser": partial(own_loop, alpha=None),
    "fit, PGD-2 (1,000 images)": partial(art_trainer, generator=False),
    "fit_generator, the same": partial(art_trainer, generator=True),
    "a run on 1,000 PNG files": train_on_folder,
    "evaluate 1,000 PNG files, fast": evaluate_folder,
    "export WRN-28-3, WRN-28-10": export,
    "start-up: --help, train --help": start_up,
}


def measure(name: str, count: int) -> list[float]:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        job, start = CASES[name](count, Path(folder)), time.perf_counter()
        job()
        return [time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--case", nargs=2, metavar=("NAME", "SIZE"), help="run one case in this process")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.case:
        print(json.dumps(measure(options.case[0], int(options.case[1]))))
        return
    rows = []
    for name in CASES:
        row: dict[str, Any] = {"case": name}
        for label, count in (("small", SMALL), ("ten times", 10 * SMALL)):
            words = ["-m", "benchmarks.width", "--threads", str(options.threads), "--case", name, str(count)]
            seconds, megabytes = json.loads(subprocess.check_output([sys.executable, *words]))
            row |= {f"{label}, s": round(seconds, 2), f"{label}, peak MB": round(megabytes)}
        rows.append(row)
    common.publish(options.results / "width.json", rows)


if __name__ == "__main__":
    main()
