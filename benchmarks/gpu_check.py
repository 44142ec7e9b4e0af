"""All checks of a GPU in one run: the tests, then the speed of each model. A failure or a crash stops nothing.

Each part runs in a process of its own, since one CUDA error spoils all later calls. The results file is written again
after every part, so a run that is cut short leaves what it found.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from art_s2o.support import hardware, store
from benchmarks import common
from benchmarks.speed import SIZES

ROOT = common.HERE.parent
_TAIL = 3000


def parts(device: str, kind: str) -> dict[str, list[str]]:
    """Each part's arguments to Python. ``{out}`` is a folder for its results."""
    tests = [ROOT / "tests/test_gpu.py", *sorted(ROOT.glob("tests/device/test_*.py"))]
    pytest = ["-m", "pytest", "--tb=short", "-p", "no:cacheprovider", "--junitxml", "{out}/tests.xml"]
    speed = ["-m", "benchmarks.speed", "--device", device, "--results", "{out}", "--models"]
    return {path.name: [*pytest, str(path)] for path in tests} | {
        f"speed of {model}": [*speed, model] for model in SIZES.get(kind, SIZES["cpu"])
    }


def _failed_tests(path: Path) -> Iterator[dict[str, str]]:
    for case in ElementTree.parse(path).iter("testcase"):
        for fault in (*case.iter("failure"), *case.iter("error")):
            yield {"test": case.attrib["name"], "failure": (fault.text or "")[-_TAIL:]}


def run_part(arguments: list[str], device: str, seconds: float) -> dict[str, Any]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *(word.replace("{out}", out) for word in arguments)]
        try:
            environment = os.environ | {"TEST_DEVICE": device}
            status = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=seconds
            ).returncode
            outcome = f"exit status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"stopped after {seconds:g} s"
        rows = [row for path in sorted(Path(out).glob("*.json")) for row in store.read_json(path)["rows"]]
        rows += [row for path in Path(out).glob("*.xml") for row in _failed_tests(path)]
        log.seek(0)
        output = log.read()[-_TAIL:]
    if failures := sum("failure" in row for row in rows):
        outcome = f"{failures} failed"
    return {"outcome": outcome, "seconds": round(time.perf_counter() - start), "rows": rows, "output": output}


def main() -> int:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", default=[""], help="run the parts whose names contain one of these")
    parser.add_argument("--limit", type=float, default=1800, help="seconds after which a part is stopped")
    options = parser.parse_args()
    try:
        device = hardware.choose_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    path, found = options.results / "gpu_check.json", {}
    for name, arguments in parts(str(device), device.type).items():
        if any(word in name for word in options.only):
            found[name] = run_part(arguments, str(device), options.limit)
            record = {"environment": common.environment(device), "parts": found}
            store.write_text(path, json.dumps(record, indent=1) + "\n")
            print(f"{name}: {found[name]['outcome']}", flush=True)
    if not found:
        parser.error(f"no part's name contains {' or '.join(options.only)}")
    print(f"Results: {path}")
    return int(any(part["outcome"] != "passed" for part in found.values()))


if __name__ == "__main__":
    sys.exit(main())
