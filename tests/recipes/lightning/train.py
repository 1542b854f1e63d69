"""Fits a small network to random data with Lightning."""

import argparse
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.network(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


parser = argparse.ArgumentParser()
parser.add_argument("--ckpt-path")
arguments = parser.parse_args()

lightning.seed_everything(4711)
model, dataset = Regression(), TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=40,
    callbacks=ModelCheckpoint("checkpoints"),
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(dataset, batch_size=8), ckpt_path=arguments.ckpt_path)
if trainer.is_global_zero:
    Path("final.txt").write_text(str([weights.tolist() for weights in model.parameters()]))
