"""A plain PyTorch script that knows nothing of runner. It prints its score."""

import argparse

import torch
from torch import nn
from torch.optim import lr_scheduler

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--schedule", choices=["cosine", "constant"], default="cosine")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=400)
args = parser.parse_args()

# A noisy wave, the same for every seed.
torch.manual_seed(0)
x = torch.rand(3000, 2) * 4 - 2
y = torch.sin(2 * x[:, :1]) * torch.cos(2 * x[:, 1:]) + 0.1 * torch.randn(3000, 1)

torch.manual_seed(args.seed)
model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
cosine = lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

for step in range(1, args.steps + 1):
    batch = torch.randint(2000, (32,))
    loss = nn.functional.mse_loss(model(x[batch]), y[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if args.schedule == "cosine":
        cosine.step()
    if step % 100 == 0 or step == args.steps:
        with torch.no_grad():
            val_loss = nn.functional.mse_loss(model(x[2000:]), y[2000:])
        print(f"step {step}  train loss {loss.item():.6f}  val loss {val_loss.item():.6f}")
