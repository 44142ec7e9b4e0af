"""The package versions that runs and reports record."""

from functools import cache
from importlib import metadata

from art_s2o import __version__

_PACKAGES = ("torch", "torchvision", "timm", "numpy", "pyautoattack", "adversarial-robustness-toolbox", "torchattacks")


@cache
def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def package_versions() -> dict[str, str]:
    return {"art_s2o": __version__} | {package: _installed(package) for package in _PACKAGES}
