import json
import sys

from benchmarks import gpu_check


def test_it_goes_on_past_a_crash_a_hang_and_a_failure(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text("def test_a(): assert 1 == 2\ndef test_b(): pass\ndef test_c(): 1 / 0\n")
    parts = {
        "crash": ["-c", "import os; print('so far', flush=True); os._exit(139)"],
        "tests": [*gpu_check.parts("cpu", "cpu")["test_gpu.py"][:-1], str(tmp_path / "test_it.py")],
        "fine": ["-c", "import os; print(os.environ['TEST_DEVICE'])"],
    }
    monkeypatch.setattr(gpu_check, "parts", lambda *_: parts)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu", "--results", str(tmp_path / "results")])
    assert gpu_check.main() == 1
    (path,) = (tmp_path / "results").iterdir()
    crash, tests, fine = json.loads(path.read_text())["parts"].values()
    assert (crash["outcome"], crash["output"]) == ("exit status 139", "so far\n")
    assert [row["test"] for row in tests["rows"]] == ["test_a", "test_c"]
    assert (fine["outcome"], fine["output"]) == ("passed", "cpu\n")
    assert gpu_check.run_part(["-c", "import time; time.sleep(60)"], "cpu", 0.2)["outcome"] == "stopped after 0.2 s"
