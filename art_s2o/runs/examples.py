"""Writing an evaluation's examples to files, and counting those that still fool the model when read back."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from art_s2o.data.arrays import as_inputs
from art_s2o.data.images import ImageFiles
from art_s2o.evaluation import Report, verify
from art_s2o.evaluation.arena import Arena
from art_s2o.evaluation.grid import on_grid
from art_s2o.evaluation.subject import examined
from art_s2o.runs.targets import Target
from art_s2o.support import store, tables
from art_s2o.support.randomness import seeded

_INDEX = "examples.csv"


def _levels(target: Target) -> Tensor:
    """For each feature, how many levels a unit has; 0 if it is continuous."""
    samples = target.samples
    for levels in (1, 255) if len(samples.shape) > 1 else (1,):
        scaled = (levels * as_inputs(x, target.threat) for x, _ in samples.blocks())
        whole = torch.stack([((x - x.round()).abs() <= 1e-4 * (levels > 1)).all(0) for x in scaled]).all(0)
        if len(samples.shape) == 1 or (whole.all() and (levels > 1 or target.threat.extent != (0, 1))):
            return levels * whole.float()
    return torch.zeros(samples.shape)


def check_place(target: Target, path: Path) -> None:
    """Before any work: ``path`` is an ``.npz`` file, or a folder that can take 8-bit images."""
    if path.suffix.lower() == ".npz":
        return
    shape, (low, high) = target.samples.shape, target.threat.extent
    levels = float(_levels(target).min())
    if len(shape) != 3 or shape[0] not in (1, 3) or not (levels and low >= 0 and high * levels <= 255):
        raise ValueError(f"only 8-bit images are saved as a folder of PNG files; give a name such as {path.stem}.npz")
    store.check_free(path, _INDEX, "a folder of examples")


def _write_images(folder: Path, names: list[str], pixels: Tensor) -> Tensor:
    for stale in folder.glob(f"[0-9]*/{'[0-9]' * 6}.png") if (folder / _INDEX).exists() else ():
        stale.unlink()
    store.write_text(folder / _INDEX, "")
    for name, image in zip(names, pixels.round().byte().permute(0, 2, 3, 1).squeeze(3).numpy(), strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / name)
    return ImageFiles(folder, [folder / name for name in names], pixels.shape[1:]).decode(range(len(names)))


def save_examples(target: Target, report: Report, path: Path, device: torch.device) -> tuple[int, int]:
    """One for every sample, on the grid where the input has one. Gives how many still fool the model, of how many."""
    threat, levels, size = target.threat, _levels(target), report.setup.batch_size
    found, labels = torch.as_tensor(report.adversarial), torch.as_tensor(report.labels)
    names = [f"{label}/{number:06}.png" for number, label in enumerate(labels.tolist())]
    with seeded(report.setup.seed), examined(target.model, device) as subject:

        def beside_data(values: Tensor) -> "zip[tuple[Tensor, Tensor, Tensor]]":
            clean = (as_inputs(x, threat, device) for x, _ in target.samples.blocks(4 * size))
            return zip(clean, *((part.to(device) for part in t.split(4 * size)) for t in (labels, values)), strict=True)

        subject.meet(found[:3].to(device))
        if levels.any():
            arenas = ((Arena(subject, x, y, threat, size, 0), part) for x, y, part in beside_data(found))
            found = torch.cat([on_grid(arena, part, levels.to(device)).cpu() for arena, part in arenas])
        if as_arrays := path.suffix.lower() == ".npz":
            with store.atomic(path) as file:
                np.savez(file, x=found.numpy(), y=labels.numpy())
            with np.load(path) as arrays:
                read = torch.from_numpy(arrays["x"])
        else:
            read = _write_images(path, names, found * levels)
        fooled = torch.cat(
            [
                verify(subject.logits, threat, x, y, as_inputs(part, threat)).fooled.cpu()
                for block in beside_data(read)
                for x, y, part in zip(*(tensor.split(size) for tensor in block), strict=True)
            ]
        )
    broken = torch.as_tensor(report.correct) & ~torch.as_tensor(report.robust)
    if not as_arrays:
        rows = [[name, str(fools).lower()] for name, fools in zip(names, fooled.tolist(), strict=True)]
        store.write_text(path / _INDEX, tables.render([["file", "fools the model"], *rows], "csv") + "\n")
    return int((fooled & broken).sum()), int(broken.sum())
