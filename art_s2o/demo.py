"""``python -m art_s2o.demo [FOLDER]``: train, attack and export on scikit-learn's digits, in about a minute."""

import sys
from pathlib import Path

from art_s2o.recipes import load_recipe
from art_s2o.runs.evaluate import evaluate_target
from art_s2o.runs.export import RunExport
from art_s2o.runs.targets import run_target
from art_s2o.runs.train import train
from art_s2o.support import tables

_MODELS = {"undefended": {"method": "clean", "alpha": 0}, "s2o": {}}


def main(folder: Path, **changes: object) -> None:
    rows = [["model", "clean", "robust"]]
    for name, fields in _MODELS.items():
        print(f"Training and attacking the {name} model", flush=True)
        run = train(load_recipe("digits", **fields, **changes), folder / name, device="cpu")
        report, path = evaluate_target(run_target(run.folder, weights="last"), device="cpu", curve=True)
        rows.append([name, f"{report.clean_accuracy:.1%}", f"{report.robust_accuracy:.1%}"])
    submission = RunExport(run.folder, weights="last").write("robustbench", "Demo2027Digits", folder / "export")
    print(f"\n{report.samples} test digits, {report.threat}, suite: {report.suite}\n\n{tables.render(rows)}\n")
    print(f"Report page: {path.with_suffix('.html')}\nExport:      {submission.path}\n{submission.notes[1]}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo-output"))
