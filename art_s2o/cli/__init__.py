"""The ``art-s2o`` command. Each module parses and prints one command; torch is loaded only once there is work to do."""

import signal
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from art_s2o import __version__, recipes
from art_s2o.cli import compare, evaluate, experiments, export, inspect, listing, predict, search, sweep, train
from art_s2o.support.errors import NonFiniteLoss, NotRobustEnough

app = App(
    name="art-s2o",
    help="Train adversarially robust classifiers, measure their robustness and export them to RobustBench.",
    version=__version__,
    default_parameter=Parameter(consume_multiple=True, negative_iterable=(), negative_none=(), show_default=False),
    result_action="return_value",
)

app.command(train.train, help_epilogue=f"Recipes: {', '.join(recipes.names())}.")
app.command(search.search, help_epilogue=f"Recipes: {', '.join(recipes.names(searches=True))}.")
for _command in (
    evaluate.evaluate,
    predict.predict,
    inspect.inspect,
    export.export,
    compare.compare,
    sweep.sweep,
    experiments.capacity,
    experiments.restarts,
):
    app.command(_command)
app.command(listing.listing, name="list")

_NO_MEMORY = "the device ran out of memory; lower --batch-size, or use another --device"


def main(arguments: Sequence[str] | None = None) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            app(arguments, exit_on_error=False, print_error=False)
    except (CycloptsError, ValueError, OSError, ImportError, NonFiniteLoss) as error:
        print(f"art-s2o: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except NotRobustEnough as error:
        print(f"art-s2o: {error}", file=sys.stderr)
        return 2
    except (RuntimeError, MemoryError) as error:
        from art_s2o.support.hardware import out_of_memory

        if not out_of_memory(error):
            raise
        print(f"art-s2o: {error if 'batch_size' in str(error) else _NO_MEMORY}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("art-s2o: stopped; the same command goes on from what was saved", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
