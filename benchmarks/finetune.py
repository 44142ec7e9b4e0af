"""The finetune recipe beside cpu from scratch, on small folders of unequal classes, and predict beside a DataLoader.

The recipe was tuned on other classes and images: CIFAR-10's 0, 3, 4 and 9, and Fashion-MNIST's 0, 3, 4 and 5.
Each folder is tested on 1,000 further training images of its data set, in the same proportions, at Linf 2/255.
"""

import timeit
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from art_s2o import evaluate, load_model
from art_s2o.data.sources import open_split
from art_s2o.recipes import load_recipe
from art_s2o.runs.predict import predict
from art_s2o.support import store
from benchmarks import common

FOLDERS = {  # the data set, and the training images of each class
    "vehicles and birds": ("data", {1: 200, 8: 100, 2: 50}),
    "animals": ("data", {6: 220, 7: 120, 5: 80, 2: 40}),
    "tops and shoes": ("fashion", {2: 200, 6: 100, 7: 60, 9: 40}),
}
TESTED = 1000


def write_folder(folder: Path, source: str, counts: dict[int, int]) -> None:
    samples = open_split(source, "train")[0]
    for label, count in counts.items():
        rows = (samples.y == label).nonzero()[: count + -(-TESTED * count // sum(counts.values())), 0]
        for number, image in enumerate(samples.take(rows)[0].permute(0, 2, 3, 1).squeeze(3).numpy()):
            path = folder / ("train" if number < count else "test") / f"class{label}" / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)


def plain_loop(run: Path, folder: Path) -> None:
    model, images = load_model(run), datasets.ImageFolder(folder, transforms.ToTensor())
    with torch.inference_mode():
        for x, _ in DataLoader(images, 64, num_workers=2):
            model(x).softmax(1).max(1)


def predicting(run: Path, folder: Path) -> dict[str, float]:
    """Seconds on the clock, the least of three rounds."""
    ways = {"predict s": partial(predict, run, [folder]), "DataLoader s": partial(plain_loop, run, folder)}
    rounds = [{name: timeit.timeit(way, number=1) for name, way in ways.items()} for _ in range(3)]
    return {name: round(min(times[name] for times in rounds), 2) for name in ways}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--fashion", default="fashion-mnist", help="or a folder with its train.npz")
    parser.add_argument("--folders", nargs="+", choices=FOLDERS, default=list(FOLDERS))
    parser.add_argument("--predict", action="store_true", help="also time predictions; every core must be idle")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work, rows = options.work / "finetune", []
    for name in options.folders:
        source, counts = FOLDERS[name]
        if not (folder := work / name).exists():
            write_folder(folder, getattr(options, source), counts)
        for recipe in ("cpu", "finetune"):
            run, seconds = common.timed_run(load_recipe(recipe, data=str(folder), eps="2/255"), work / f"{name} runs")
            if not (path := run / "figures.json").exists():
                report = evaluate(load_model(run), open_split(str(folder), "test")[0], eps="2/255")
                figures = {"clean": report.clean_accuracy, "fast": report.robust_accuracy}
                figures["commonest class"] = report.commonest_class.samples / report.samples
                row = {"folder": name, "images": sum(counts.values()), "recipe": recipe, "CPU s": round(seconds)}
                row |= {key: round(100 * value, 1) for key, value in figures.items()}
                store.write_json(path, row)
            rows.append(store.read_json(path) | (predicting(run, folder / "test") if options.predict else {}))
            print(rows[-1], flush=True)
    common.publish(options.results / "finetune.json", rows)


if __name__ == "__main__":
    main()
