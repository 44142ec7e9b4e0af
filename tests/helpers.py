"""Tiny models and data, and a record of everything that a call must leave alone."""

import contextlib
import io
import math
import multiprocessing
import random
import shlex
import signal
import warnings

import numpy as np
import torch
from PIL import Image
from torch import nn

TINY_SEARCH = {
    "model": "robnet_2_2_supernet",
    "epochs": 1,
    "batch_size": 32,
    "max_iter": 1,
    "validation_steps": 1,
    "candidates": 4,
    "keep": 0.75,
    "recalibration_size": 16,
    "fsp_size": 8,
    "finetune_size": 32,
}


def command(line, fails=False):
    """All that the command prints."""
    from art_s2o.cli import main

    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        status = main(shlex.split(line))
    assert status == fails, printed.getvalue()
    return printed.getvalue()


def matrix_of(function, shape):
    return torch.autograd.functional.jacobian(function, torch.zeros(1, *shape)).reshape(-1, math.prod(shape)).double()


def kill_often(job, progress, times=6):
    """Start ``job`` again and again, and kill it at a random moment soon after it has saved more ``progress()``."""
    moments, interrupted = random.Random(0), set()
    for _ in range(times):
        child, before = multiprocessing.get_context("fork").Process(target=job), progress()
        child.start()
        while child.is_alive() and progress() <= before:
            child.join(0.005)
        child.join(moments.uniform(0, 0.02))
        child.kill()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        interrupted |= {progress()} if child.exitcode else set()
    assert len(interrupted) >= 2, f"the kills fell outside the work: {interrupted}"


def blobs(count=96, classes=3, shape=(3, 8, 8), seed=0, noise=0.1):
    """Classes that a few epochs separate: a fixed pattern each, plus noise."""
    patterns = torch.rand(classes, *shape, generator=torch.Generator().manual_seed(99))
    y = torch.arange(count) % classes
    x = patterns[y] + noise * torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))
    return x.clamp(0, 1), y


def cnn(num_classes=3, norm=True, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1),
            nn.BatchNorm2d(8) if norm else nn.Identity(),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(128, 16),
            nn.ReLU(),
            nn.Linear(16, num_classes),
        )


def tiny_cnn(num_classes):
    from art_s2o.models import create_model

    return create_model("small_cnn", num_classes, input_shape=(3, 8, 8), width=4, features=16)


def fitted(classes=3, count=60, noise=0.15):
    model, (x, y) = cnn(classes), blobs(count, classes, noise=noise)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval(), x, y


def classifier_for(model, classes=3, shape=(3, 8, 8), lr=0.05, **options):
    from art.estimators.classification import PyTorchClassifier

    options = {"clip_values": (0, 1), "loss": nn.CrossEntropyLoss(), "device_type": "cpu"} | options
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    return PyTorchClassifier(model, input_shape=shape, nb_classes=classes, optimizer=optimizer, **options)


def random_state():
    return (
        torch.get_rng_state().tolist(),
        str(np.random.get_state()[1].tolist()),
        np.random.get_state()[2],
        random.getstate(),
    )


def footprint(model):
    return (
        [(module.training, sorted(vars(module))) for module in model.modules()],
        [(p.requires_grad, p.stride(), None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        [hash(value.numpy().tobytes()) for value in model.state_dict().values()],
        random_state(),
    )


def same_weights(first, second):
    first, second = (m.state_dict() if isinstance(m, nn.Module) else m for m in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def write_npz(folder, classes=3, shape=(3, 8, 8), count=120):
    folder.mkdir(parents=True, exist_ok=True)
    for split, size, seed in (("train", count, 0), ("test", 30, 1)):
        x, y = blobs(size, classes, shape, seed)
        np.savez(folder / f"{split}.npz", x=(x * 255).byte().permute(0, 2, 3, 1).numpy(), y=y.numpy())
    return folder


def write_images(folder, count=60, side=8):
    x, y = blobs(count, shape=(3, side, side))
    for number, (image, label) in enumerate(zip((x * 255).byte().permute(0, 2, 3, 1), y, strict=True)):
        (folder / f"class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.contiguous().numpy()).save(folder / f"class{label}/{number}.png")
    return folder


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(24, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(x.reshape(len(x), 8, 24))[0].mean(1))


class Sequential1d(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.rnn, self.head = nn.GRU(5, 8, batch_first=True), nn.Linear(8, num_classes)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Wrapped(nn.Module):
    """``after(net(before(x)))``"""

    def __init__(self, net, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.net, self.before, self.after = net, before, after

    def forward(self, x):
        return self.after(self.net(self.before(x)))


class Awkward(nn.Module):
    """Declares its head first, calls .view, and has keys that RobustBench would cut."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.head = nn.Linear(4 * 4 * 4, num_classes)
        self.sub_model = nn.ModuleDict({"module": nn.Conv2d(3, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)})

    def forward(self, x):
        x = self.sub_model["norm"](self.sub_model["module"](x)).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 4).view(len(x), -1))


def worst_margins(model, x, y, eps, norm):
    """Per sample, the largest margin that any allowed point gives a linear model. In float64, with the box."""
    weight, bias, x = model.weight.detach().double(), model.bias.detach().double(), x.double()[:, None]
    slope, offset = weight[None] - weight[y][:, None], bias[None] - bias[y][:, None]
    if norm == "Linf":
        best = (x + eps * slope.sign()).clamp(0, 1)
    else:
        low, high = torch.zeros(*slope.shape[:2], 1).double(), torch.full((*slope.shape[:2], 1), 1e4).double()
        for _ in range(40):
            middle = (low + high) / 2
            inside = ((x + middle * slope).clamp(0, 1) - x).norm(dim=2, keepdim=True) <= eps
            low, high = torch.where(inside, middle, low), torch.where(inside, high, middle)
        best = (x + low * slope).clamp(0, 1)
    return ((best * slope).sum(2) + offset).scatter(1, y[:, None], -math.inf).amax(1)


def linear_problem(classes, norm, uneven=False, count=200):
    """Many inputs lie on the bounds, and eps is where half of the samples fall."""
    model, x = nn.Linear(30, classes), (1.6 * torch.rand(count, 30) - 0.3).clamp(0, 1)
    if uneven:  # a few classes have low logits that move very fast
        model.weight.data[:10] *= 8
        model.bias.data[:10] = -model.weight.data[:10].sum(1) / 2 - 4
    y = model(x).argmax(1)
    radii = torch.logspace(-2.5, -0.1 if norm == "Linf" else 0.3, 9).tolist()
    eps = min(radii, key=lambda eps: abs((worst_margins(model, x[:30], y[:30], eps, norm) < 0).float().mean() - 0.5))
    return model, x, y, eps
