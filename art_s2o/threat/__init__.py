"""What an attacker may do: norms, radii and bounds. Reading a radius does not load torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
