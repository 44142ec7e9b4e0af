"""Adversarial training with S²O in Hugging Face's ``Trainer``. Needs the ``transformers`` extra."""

from pathlib import Path
from typing import Any

from torch import nn

from art_s2o.adapters.loss import AdversarialLoss
from art_s2o.data.samples import as_pair
from art_s2o.support import store
from art_s2o.support.imports import import_extra

_transformers = import_extra("transformers", "transformers")
_STATE = "s2o.pt"


class S2OTrainer(_transformers.Trainer):  # type: ignore[name-defined]
    """A ``Trainer`` that trains on ``loss``, and keeps S²O's state in its checkpoints. It evaluates on clean input."""

    def __init__(self, *args: Any, loss: AdversarialLoss, **options: Any) -> None:
        super().__init__(*args, **options)
        self.adversarial_loss, self.model_accepts_loss_kwargs = loss, False

    def compute_loss(self, model: nn.Module, inputs: Any, return_outputs: bool = False, **options: Any) -> Any:
        if return_outputs or not model.training:
            return super().compute_loss(model, inputs, return_outputs, **options)
        return self.adversarial_loss(model, *as_pair(inputs))

    def save_model(self, output_dir: str | None = None, *args: Any, **options: Any) -> None:
        super().save_model(output_dir, *args, **options)
        if self.args.should_save:
            store.write_state(Path(output_dir or self.args.output_dir, _STATE), self.adversarial_loss.state_dict())

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = _transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        if folder and (path := Path(str(folder), _STATE)).exists():
            self.adversarial_loss.load_state_dict(store.read_state(path))
        return super().train(resume_from_checkpoint, *args, **options)
