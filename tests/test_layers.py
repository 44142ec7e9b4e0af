"""Imports point downward, as docs/architecture.md draws it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "__init__ __main__",
    "cli demo",
    "search reports",
    "runs",
    "export",
    "trainer adapters.timm adapters.evasion adapters.robustbench",
    "statistics",
    "training evaluation",
    "adapters.attacks adapters.autoattack",
    "adapters.classifier adapters.guard",
    "s2o spectral attacks",
    "models data recipes",
    "network threat settings",
    "store distributed randomness imports units errors tables figures versions",
    "hardware",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
PEERS = {"art", "torchattacks", "pyautoattack", "robustbench"}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("art_s2o."): path
    for folder in ("art_s2o", "adapters")
    for path in (ROOT / folder).rglob("*.py")
}


def part_of(module):
    return ".".join(module.split(".")[: 2 if module.startswith("adapters.") else 1])


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


@pytest.mark.parametrize("part", LEVELS)
def test_imports_point_downward(part):
    names = {name for module, path in FILES.items() if part_of(module) == part for name in imports(path)}
    ours = {part_of(name.removeprefix("art_s2o.")) for name in names if name.startswith("art_s2o.")}
    assert not {other for other in ours - {part, "__version__"} if LEVELS[other] <= LEVELS[part]}
    allowed = PEERS if part.startswith("adapters.") else {"art"} if part == "trainer" else set()
    assert {name.partition(".")[0] for name in names} & PEERS <= allowed


def test_every_module_has_a_layer_and_ships():
    assert set(map(part_of, FILES)) == set(LEVELS)
    packages = {module.rpartition(".")[0] for module in FILES} - {""}
    assert all(f'"art_s2o.{package}"' in (ROOT / "pyproject.toml").read_text() for package in packages)
