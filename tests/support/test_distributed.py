import os
import socket
import subprocess
import sys

import distributed_job
import pytest
import torch


def test_two_processes_equal_one(data, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run(
        [sys.executable, *launch, distributed_job.__file__, tmp_path / "two", data],
        check=True,
        env=environment,
        timeout=300,
    )
    distributed_job.job(tmp_path / "one", str(data))
    alone, first, second = (torch.load(tmp_path / name) for name in ("one/rank0.pt", "two/rank0.pt", "two/rank1.pt"))
    torch.testing.assert_close(first["laplace", 71][:2], second["laplace", 71][:2], rtol=0, atol=0)
    for case in (("laplace", 73), ("soft-label", 71)):
        torch.testing.assert_close(first[case][:2], second[case][:2], rtol=0, atol=0)
        torch.testing.assert_close(first[case][:2], alone[case][:2], rtol=1e-3, atol=1e-4)
        for key in ("loss", "validation_robust_accuracy"):
            assert first[case][2][key] == pytest.approx(alone[case][2][key], rel=1e-3)
    for ranked in (first, second):
        torch.testing.assert_close(ranked["report"][:2], alone["report"][:2], rtol=0, atol=0)
        assert ranked["report"][2] == alone["report"][2]
    torch.testing.assert_close(first["ensemble"], second["ensemble"], rtol=0, atol=0)
    torch.testing.assert_close(first["ensemble"], alone["ensemble"], rtol=1e-3, atol=1e-4)
    assert first["search"] == second["search"]
    assert [model for model, *_ in first["search"]] == [model for model, *_ in alone["search"]]
    assert sum(robust is not None for *_, robust in first["search"]) == 3
    assert first["interrupted"] == 3
    assert (tmp_path / "two/resumed/last.safetensors").read_bytes() == (
        tmp_path / "two/whole/last.safetensors"
    ).read_bytes()
    assert len(list((tmp_path / "two/whole/reports").iterdir())) == 2
