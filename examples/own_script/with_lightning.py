"""A Lightning script that knows nothing of runner. Its CSVLogger keeps the score."""

import argparse
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Wave(lightning.LightningModule):
    def __init__(self, lr: float, schedule: str, seed: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        if self.hparams.schedule == "constant":
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--schedule", choices=["cosine", "constant"], default="cosine")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--out", default=".")
args = parser.parse_args()

# A noisy wave, the same for every seed.
torch.manual_seed(0)
x = torch.rand(3000, 2) * 4 - 2
y = torch.sin(2 * x[:, :1]) * torch.cos(2 * x[:, 1:]) + 0.1 * torch.randn(3000, 1)

lightning.seed_everything(args.seed)
trainer = lightning.Trainer(
    max_epochs=args.epochs, logger=CSVLogger(args.out), devices=1, enable_checkpointing=False
)
trainer.fit(
    Wave(args.lr, args.schedule, args.seed),
    DataLoader(TensorDataset(x[:2000], y[:2000]), batch_size=32, shuffle=True),
    DataLoader(TensorDataset(x[2000:], y[2000:]), batch_size=1000),
)
