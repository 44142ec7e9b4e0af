"""Writing a run's progress, and going on from the last of it that is sound."""

import threading
import time
import warnings
from collections.abc import Iterator

from art_s2o.network import split_normalization
from art_s2o.runs.folder import Run
from art_s2o.support import migrations, store
from art_s2o.training import Loop
from art_s2o.training.loop import Epoch

CHECKPOINT_SECONDS = 300


def last_good_state(run: Run) -> store.State | None:
    """None if the run has no checkpoint."""
    faults = []
    for path in (path for path in (run.checkpoint, run.previous_checkpoint) if path.exists()):
        try:
            state = store.read_state(path)
        except ValueError:
            faults.append(f"{path} is damaged")
            continue
        if faults:
            warnings.warn(f"{faults[0]}; going on from the checkpoint before it", stacklevel=2)
        return migrations.checkpoint(state)
    if faults:
        raise ValueError(f"{faults[0]}, and there is no earlier one. Delete it to train from the start")
    return None


def faults(run: Run) -> Iterator[str]:
    """What is wrong with the results of a run that has finished an epoch."""
    try:
        if not run.history():
            yield f"{run.folder / 'metrics.jsonl'} is missing"
        for which in ("last", "best"):
            store.read_state(run.weights(which))
    except ValueError as error:
        yield getattr(error, "fault", str(error))


class Saver:
    """Writes the files for people first and the checkpoint last: a kill in between only repeats some work."""

    def __init__(self, run: Run, loop: Loop, interrupted: threading.Event) -> None:
        self._run, self._loop, self._interrupted = run, loop, interrupted
        self._saved_at = time.monotonic()

    def _checkpoint(self) -> None:
        self._loop.check_finite()
        if self._loop.group.rank == 0:
            store.write_state(self._run.checkpoint, self._loop.state_dict(), self._run.previous_checkpoint)
        self._saved_at = time.monotonic()

    def after_update(self) -> None:
        group = self._loop.group
        if self._run.shortcuts != self._loop.shortcuts:
            self._run.shortcuts = self._loop.shortcuts
            if group.rank == 0:
                self._run.write()
        # Ranks have to agree on stopping, which makes them wait for each other: they ask only now and then.
        if (group.size == 1 or self._loop.update.count % 20 == 0) and any(group.gather(self._interrupted.is_set())):
            self._checkpoint()
            raise KeyboardInterrupt
        if time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._checkpoint()

    def write_results(self, best: bool = True) -> None:
        progress, net = self._loop.progress, split_normalization(self._loop.result)[0]
        if self._loop.group.rank == 0 and progress.history:
            store.write_weights(self._run.folder / "last.safetensors", net.state_dict())
            if best and progress.best_weights is not None:
                prefix = "" if net is self._loop.result else "net."
                weights = {key.removeprefix(prefix): value for key, value in progress.best_weights.items()}
                store.write_weights(self._run.folder / "best.safetensors", weights)
            self._run.save_history(progress.history)

    def after_epoch(self, record: Epoch) -> None:
        self.write_results(best=self._loop.progress.best is record)
        self._checkpoint()
