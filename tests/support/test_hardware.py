"""Decisions that depend on the card, from descriptions and stand-ins. tests/device runs the product on a device."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from helpers import Recurrent, Wrapped, blobs, classifier_for, cnn, footprint
from torch import nn

from art_s2o import AdversarialTrainerS2O, S2ORegularizer, evaluate
from art_s2o.attacks import PGD
from art_s2o.cli import main
from art_s2o.network import frozen
from art_s2o.runs.optimization import create_optimizer
from art_s2o.support import hardware
from art_s2o.support.hardware import Hardware, choose_device
from art_s2o.support.randomness import seeded
from art_s2o.training.shortcuts.muon import native_arithmetic

X, Y = blobs(24)


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), (False, False)), ((7, 5), (False, True)), ((8, 0), (True, True))]
)
def test_a_card_is_described_by_its_capability(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(hardware, "find_spec", lambda _: True)
    card = hardware._describe_accelerator.__wrapped__(torch.device("cuda", 0))
    assert (card.why_no_bfloat16(asked=True) is None, card.why_no_compiling(asked=True) is None) == expected


@pytest.mark.parametrize(
    ("cap", "native"), [("", True), ("AVX2", False), ("avx512_core", False), ("AVX512_CORE_BF16", True)]
)
def test_a_cap_on_the_instruction_set_counts(cap, native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert hardware.describe(torch.device("cpu")).bfloat16 == native


@pytest.mark.parametrize("name", ["cuda:99", "meta", "xla", "gpu"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(ValueError, match=name):
        choose_device(name)


def test_mps_is_seeded_and_restored(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda *_: "before")
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, *_: calls.append(state))
    monkeypatch.setattr(torch.mps, "manual_seed", calls.append)
    with seeded(3):
        assert [type(seed) for seed in calls] == [int]
    assert calls[1:] == ["before"]


def test_evaluation_turns_tf32_off_under_both_of_its_names():
    def switches():
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        return (
            cudnn.allow_tf32,
            matmul.allow_tf32,
            *(p.fp32_precision == "tf32" for p in (cudnn.conv, cudnn.rnn, matmul)),
        )

    seen = set()
    torch.set_float32_matmul_precision("high")
    try:
        evaluate(Wrapped(cnn(), lambda x: seen.add(switches()) or x), X, Y, eps=0.1, attacks="fgsm")
        assert switches() == (True,) * 5
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(False,) * 5}


@pytest.mark.parametrize("subclass", [False, True])
def test_an_rnn_is_attacked_as_cudnn_allows(subclass, monkeypatch):
    def like_cudnn(*args, plain=torch._VF.lstm):
        output, *states = plain(*args)
        if output.requires_grad and torch.backends.cudnn.enabled and not args[6]:
            output.register_hook(lambda _: pytest.fail("cudnn RNN backward can only be called in training mode"))
        return output, *states

    model = Recurrent()
    if subclass:
        model.rnn.__class__ = type("Own", (nn.LSTM,), {})
    expected, before = copy.deepcopy(model).eval()(X), footprint(model)
    monkeypatch.setattr(torch._VF, "lstm", like_cudnn, raising=False)
    monkeypatch.setattr(hardware, "describe", lambda _: Hardware("cuda", "card"))
    with frozen(model):
        torch.testing.assert_close(model(X), expected)
    assert (PGD(0.1, steps=2)(model, X, Y) != X).any()
    assert not evaluate(model, X, expected.argmax(1), eps=0.1, attacks="pgd-2").warnings
    assert (footprint(model), model.rnn.dropout, torch.backends.cudnn.enabled) == (before, 0.5, True)


def replica_of(module):
    """As ``nn.DataParallel`` makes one, but with weights that can be told apart."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, 2 * parameter)
    return replica


@pytest.mark.parametrize("form", ["laplace", "soft-label"])
def test_each_replica_of_data_parallel_runs_its_own_head(form):
    model = cnn(norm=False)
    s2o, whole = S2ORegularizer(model, form), S2ORegularizer(model, form)
    with whole.record():
        expected = replica_of(model)(X)
    with s2o.record():
        replicas = [replica_of(model), replica_of(model)]
        logits = torch.cat([replica(part) for replica, part in zip(replicas, X.chunk(2), strict=True)])
    torch.testing.assert_close([logits, s2o.penalty(Y)], [replica_of(model)(X), whole.penalty(Y)])
    torch.testing.assert_close(logits, expected)


def test_the_trainer_says_that_it_leaves_data_parallel_out():
    model = nn.DataParallel(cnn())
    model.device_ids = [0, 1]
    with pytest.warns(UserWarning, match="torchrun"):
        AdversarialTrainerS2O(classifier_for(model), eps=0.1)


NARROW_SHORTCUT = """
import torch
from helpers import blobs, classifier_for
from torch import nn
from art_s2o import AdversarialTrainerS2O

for width in (3, 4, 6):
    layers = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 16, 1, 2)
    model = nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    trainer = AdversarialTrainerS2O(classifier_for(model, shape=(3, 32, 32), lr=0.001), eps=0.03, max_iter=1)
    trainer.fit(*blobs(256, shape=(3, 32, 32)), batch_size=32, nb_epochs=2, verbose=False)
    print(trainer.shortcuts)
"""


def test_a_narrow_strided_convolution_does_not_crash_the_process():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "MALLOC_CHECK_": "3", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-c", NARROW_SHORTCUT],
        cwd=os.path.dirname(os.path.dirname(__file__)),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on: channels-last, folded BatchNorm") == result.stdout.count("oneDNN may crash") == 3


@pytest.mark.parametrize("native", [False, True])
def test_muon_uses_bfloat16_only_where_it_is_native(native, tiny, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if "mm" in func.__name__:
                kinds.add(result.dtype)
            return result

    monkeypatch.setattr(hardware, "describe", lambda _: Hardware("cpu", "cpu", native))
    models, kinds = [cnn(), cnn()], set()
    ours, plain = (create_optimizer(model, tiny(optimizer="muon", lr=0.01)) for model in models)
    for model in models:
        nn.functional.cross_entropy(model(X), Y).backward()
    plain.step()
    with Products(), native_arithmetic(ours, torch.device("cpu")):
        ours.step()
    assert kinds == {torch.bfloat16 if native else torch.float32}
    mine, theirs = (model[0].weight - cnn()[0].weight for model in models)
    assert (mine - theirs).norm() < 0.1 * theirs.norm()


class Hungry(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(*cnn(num_classes))

    def forward(self, x):
        if x.shape[0] > 16:
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(x)


def test_running_out_of_memory_names_the_cure_and_the_cure_works(data, tmp_path, capsys):
    words = f"train cpu --data {data} --model test_hardware:Hungry --epochs 1 --out {tmp_path} --no-progress".split()
    assert main([*words, "--batch-size", "32"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "batch_size" in line
    assert "accumulate" in line
    assert main([*words, "--batch-size", "16", "--accumulate", "2", "--train-size", "96"]) == 0
    trainer = AdversarialTrainerS2O(classifier_for(Hungry(3)), eps=0.1)
    with pytest.raises(torch.OutOfMemoryError, match=r"batch_size.*accumulate"):
        trainer.fit(X, Y, batch_size=24, verbose=False)
