import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_ships():
    folders = {path.parent.relative_to(ROOT) for top in ("art_s2o", "adapters") for path in (ROOT / top).rglob("*.py")}
    names = {".".join(folder.parts).replace("adapters", "art_s2o.adapters") for folder in folders}
    assert names == set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])
