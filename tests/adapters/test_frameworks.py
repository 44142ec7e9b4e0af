"""Inside the real Lightning and the real Trainer of transformers."""

import lightning
import pytest
import torch
import transformers
from helpers import blobs, cnn, same_weights
from torch.utils.data import DataLoader, TensorDataset

from art_s2o import AdversarialLoss
from art_s2o.adapters.transformers import S2OTrainer
from art_s2o.attacks import BIM

X, Y = blobs(32)


class Robust(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.changes = cnn(), []
        self.loss = AdversarialLoss(self.model, BIM(0.05, steps=2), alpha=1)

    def training_step(self, batch, _):
        return self.loss(self.model, *batch)

    def validation_step(self, batch, _):
        assert self.loss(self.model, *batch) > torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.changes += [
            float((attack(self.model, *batch) - batch[0]).abs().max())
            for attack in (self.loss.examples, self.loss.attack)
        ]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(tmp_path, precision):
    loader = DataLoader(TensorDataset(X, Y), 16)

    def fit(epochs, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer, module = lightning.Trainer(max_epochs=epochs, precision=precision, **quiet), Robust()
        trainer.fit(module, loader, loader, **options)
        trainer.validate(module, loader, verbose=False)  # under inference_mode
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module

    whole, _, resumed = fit(2), fit(1), fit(2, ckpt_path=tmp_path / "1.ckpt")
    assert same_weights(whole.model, resumed.model)
    assert whole.changes == pytest.approx([0.05] * len(whole.changes), rel=1e-4)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_of_transformers(tmp_path, bf16):
    data, seen = [{"pixel_values": (x - 0.5) / 0.25, "labels": y} for x, y in zip(X, Y, strict=True)], []

    def fit(resume=None):
        torch.manual_seed(0)
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=3
        )
        model = transformers.ResNetForImageClassification(config)
        model.resnet.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            use_cpu=True,
            bf16=bf16,
            report_to=[],
            disable_tqdm=True,
        )
        loss = AdversarialLoss(model, BIM(0.05, steps=1), mean=[0.5] * 3, std=[0.25] * 3, alpha=1)
        trainer = S2OTrainer(model, arguments, train_dataset=data, loss=loss)
        trainer.train(resume)
        assert trainer.predict(data).predictions.shape == (32, 3)
        return model, loss.s2o.state_dict()

    (whole, state), (resumed, again) = fit(), fit(str(tmp_path / "checkpoint-2"))
    assert (same_weights(whole, resumed), same_weights(state, again), len(state) > 0) == (True, True, True)
    assert float((seen[1] - seen[0]).abs().max()) == pytest.approx(0.05 / 0.25, rel=1e-4)
