"""Adversarially fine-tune a pretrained timm model with S²O, in a plain loop, with eps in pixel units.

python examples/finetune_timm.py --data cifar10 --epochs 5
"""

import argparse

import torch
from timm.utils import ModelEmaV3
from torch.nn.functional import cross_entropy

from art_s2o import Report, S2ORegularizer, evaluate
from art_s2o.attacks import PGD
from art_s2o.data.sources import open_split
from art_s2o.models import create_model


def finetune(data: str, epochs: int, eps: str, batch_size: int) -> Report:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, test = open_split(data, "train")[0], open_split(data, "test")[0]
    # timm's mean and std go inside the model, so the attack works on pixels in [0, 1].
    model = create_model("timm/resnet18.a1_in1k", train.num_classes, pretrained=True).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.05)  # these weights are large
    s2o, attack, average = S2ORegularizer(model), PGD(eps, steps=3), ModelEmaV3(model, 0.99)
    step = 0
    for _ in range(epochs):
        for indices in torch.randperm(len(train)).tensor_split(max(1, len(train) // batch_size)):
            images, y = (part.to(device) for part in train.take(indices))
            x = images / 255 if images.dtype == torch.uint8 else images
            x_adv = attack(model, x, y)
            with s2o.record():
                model(x)
                logits = model(x_adv)
            optimizer.zero_grad()
            s2o(cross_entropy(logits, y), y).backward()
            optimizer.step()
            step += 1
            average.decay = min(0.99, step / (step + 10))
            average.update(model)
    return evaluate(average.module, test, eps=eps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="colour images, as for art-s2o train")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--eps", default="4/255")
    parser.add_argument("--batch-size", type=int, default=128)
    print(finetune(**vars(parser.parse_args())))
