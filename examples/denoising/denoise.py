"""A task that is not classification, and a callback. From this folder:

python -m runner +experiment=denoise
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from runner import BatchResult

KINDS, LENGTH = 4, 32


def waves(count: int) -> dict[str, list[dict[str, Any]]]:
    """Sine waves of a few frequencies. An item may be any structure, here a dict."""
    time = torch.linspace(0, 2 * math.pi, LENGTH)
    items = [
        {"kind": n % KINDS, "wave": torch.sin((1 + n % KINDS) * time + 7 * torch.rand(()))}
        for n in range(count)
    ]
    return {"train": items}


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(KINDS, 8)
        self.body = nn.Sequential(nn.Linear(LENGTH + 8, 96), nn.GELU(), nn.Linear(96, LENGTH))

    def forward(self, noisy: Tensor, kind: Tensor) -> Tensor:
        wave: Tensor = self.body(torch.cat([noisy, self.embedding(kind)], dim=1))
        return wave


def task(model: nn.Module, batch: dict[str, Tensor], noise: float) -> BatchResult:
    """The runner seeds this noise: anew for each update, and alike for every evaluation."""
    wave = batch["wave"]
    error = model(wave + noise * torch.randn_like(wave), batch["kind"]) - wave
    worst = error.detach().abs().amax(dim=1)
    return BatchResult(error.square().mean(dim=1).sum(), len(wave), {"worst_error": worst.sum()})


class KeepNorms:
    """Lets an update turn each embedding, but not stretch it."""

    def on_before_optimize(self, ctx: Any) -> Tensor:
        norms: Tensor = ctx.model.embedding.weight.detach().norm(dim=1, keepdim=True)
        return norms

    def on_after_optimize(self, ctx: Any, norms: Tensor) -> None:
        weight = ctx.model.embedding.weight.detach()
        weight.mul_(norms / weight.norm(dim=1, keepdim=True))
        ctx.log("embedding_norm", weight.norm())
