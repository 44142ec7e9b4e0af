"""Our plug-ins, and finding the user's."""

from collections.abc import Sequence

from art_s2o.support.imports import import_object
from art_s2o.training.plugin import Plugin
from art_s2o.training.plugins.average import Average
from art_s2o.training.plugins.awp import AWP
from art_s2o.training.plugins.s2o import S2O
from art_s2o.training.plugins.spectral import Clipping, Orthogonality
from art_s2o.training.plugins.supernet import Sampling
from art_s2o.training.settings import Training, refuse_unknown

# In the order in which they act, under their keys in a checkpoint.
_OURS = {"supernet": Sampling, "awp": AWP, "s2o": S2O, "lotos": Orthogonality, "clipping": Clipping, "average": Average}


def find_plugins(own: Sequence[str | type[Plugin]], settings: Training) -> dict[str, type[Plugin]]:
    """Ours, and then the user's ``own``. Every setting must belong to exactly one part."""
    kinds, taken = dict[str, type[Plugin]](_OURS), set(type(settings).model_fields)
    for number, named in enumerate(own):
        kind = import_object(named) if isinstance(named, str) else named
        if not (isinstance(kind, type) and issubclass(kind, Plugin)):
            raise ValueError(f"{named!r} is no plug-in: pass a subclass of art_s2o.training.Plugin, not yet built")
        if clashes := taken & set(kind.Settings.model_fields):
            raise ValueError(f"{kind.__name__} declares {min(clashes)!r}, which is a setting already; rename it")
        kinds[f"plugin_{number}"], taken = kind, taken | set(kind.Settings.model_fields)
    refuse_unknown(settings.model_extra or (), taken)
    return kinds
