"""Train adversarially robust classifiers with S²O, measure their robustness and export them to RobustBench.

The names are listed in ``__init__.pyi``. torch, ART and timm load when one that needs them is first used.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
