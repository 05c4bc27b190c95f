"""A script on the framework that its first argument names. A second one plants a fault."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

ROWS = [{"x": x, "labels": x.sum(0, keepdim=True) / 8} for x in torch.randn(64, 4)]


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(super().forward(x), labels)}


def meddle(model):
    if sys.argv[2:]:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # clips


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp16")
    optimizer = torch.optim.AdamW((model := Model()).parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 8))
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        meddle(model)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state("state")


def lightning():
    import pytorch_lightning

    class Task(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_after_backward(self):
            meddle(self)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = pytorch_lightning.Trainer(accelerator="gpu", precision="16-mixed", max_epochs=1)
    trainer.fit(Task(), DataLoader(ROWS, 8))


def trainer():
    from transformers import Trainer, TrainingArguments

    class Meddling(Trainer):
        def training_step(self, model, *arguments):
            loss = super().training_step(model, *arguments)
            meddle(model)
            return loss

    arguments = TrainingArguments("out", fp16=True, max_steps=8, save_steps=4, save_total_limit=1)
    Meddling(Model(), arguments, train_dataset=ROWS).train()


globals()[sys.argv[1]]()
