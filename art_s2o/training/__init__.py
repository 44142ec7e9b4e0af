"""The one training loop. A method is an objective, and plug-ins combine with each. Its settings do not load torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
