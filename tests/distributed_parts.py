"""Parts for runs on several processes. As a program under torchrun, it gives each command of
commands.json in turn, so that they share one start."""

import io
import json
import os
import signal
import sys
from contextlib import ExitStack, redirect_stderr
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from runner import BatchResult


class Block(nn.Module):
    """Has a parameter that only some batches reach, and one that none does."""

    def __init__(self):
        super().__init__()
        self.layer, self.rare = nn.Linear(5, 5), nn.Parameter(torch.ones(5))
        self.never = nn.Parameter(torch.ones(1))

    def forward(self, x, marked):
        x = torch.where(marked, x * self.rare, x) if marked.any() else x
        return self.layer(x)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        ctx.x, ctx.block = x.detach().requires_grad_(), block
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.block(ctx.x).backward(gradient)
        return ctx.x.grad, None


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(7, 7, dtype=torch.cdouble))

    def forward(self, tokens):
        return self.table[tokens].abs()


class Awkward(nn.Module):
    """For parts.tokens, with tied, frozen and unused weights. Its 5 rows divide unevenly."""

    def __init__(self, reentrant=None, sparse=False, routed=False, scalar=False, writes=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 5), nn.Linear(5, 7)
        self.head.weight = self.embedding.weight
        self.extra = nn.Embedding(7, 5, sparse=sparse, max_norm=1 if writes == "rows" else None)
        self.blocks = nn.ModuleList([Block(), Block(), Block()])
        self.blocks[0].layer.requires_grad_(False)
        self.temperature = nn.Parameter(torch.ones(() if scalar else 1))
        self.reentrant, self.routed, self.writes = reentrant, routed, writes

    def encode(self, tokens):
        x, marked = self.embedding(tokens) + self.extra(tokens), tokens[:, :1, None] == 3
        for block in self.blocks[int(tokens[0, 0]) % 2 if self.routed else 0 :][:2]:
            if self.reentrant is None or not self.training:
                x = block(x, marked).tanh_()
            elif self.reentrant == "by hand":
                x = Recomputed.apply(x, partial(block, marked=marked)).tanh()
            else:
                x = checkpoint(block, x, marked, use_reentrant=self.reentrant).tanh()
        return x

    def forward(self, tokens):
        if self.writes == "data":
            self.temperature.data.fill_(2)
        return self.head(self.encode(tokens)) * self.temperature


def by_parts(model, batch):
    """Never calls the model itself, and is 0/0 on a batch that counts nothing."""
    tokens, targets = batch
    logits = model.head(model.encode(tokens)).flatten(0, 1)
    counted = targets.flatten() >= 0
    losses = cross_entropy(logits, targets.flatten().clamp(min=0), reduction="none")
    return BatchResult((losses * counted).sum() / counted.sum() * counted.sum(), counted.sum())


def penalised(model, batch):
    result = by_parts(model, batch)
    penalty = model.blocks[1].layer.weight.square().sum() * result.count
    return BatchResult(result.loss_sum + penalty, result.count)


def weighing(model, batch):
    result = by_parts(model, batch)
    weight = model.blocks[1].layer.weight.detach().sum() * result.count
    return BatchResult(result.loss_sum, result.count, {"weight": weight})


CALLS = count(1)


def signalling(model, batch):
    if os.environ["RANK"] == "1" and str(next(CALLS)) == os.environ.get("CALLS"):
        signal.raise_signal(signal.SIGINT)
    return by_parts(model, batch)


def fails_going_back(model, batch):
    def fail(gradient):
        raise ZeroDivisionError("the user's own mistake")

    result = by_parts(model, batch)
    if os.environ["RANK"] == "1" and result.loss_sum.requires_grad:
        result.loss_sum.register_hook(fail)
    return result


class Watching:
    """Logs a sum over weights, and keeps a tensor of their shape."""

    total = None

    def on_after_optimize(self, ctx, _):
        weight = ctx.model.extra.weight.detach()
        self.total = weight.clone() if self.total is None else self.total + weight
        ctx.log("watched", self.total.sum())

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def give(words, env):
    """One command, with its status and its errors."""
    from runner.cli import _dispatch
    from runner.training.devices import Placement

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, env))
        stack.enter_context(patch("runner.report.training_curves.draw_run"))
        if env.get("AHEAD"):
            stack.enter_context(patch.object(Placement, "is_async", True))
        errors = stack.enter_context(redirect_stderr(io.StringIO()))
        return _dispatch(words), errors.getvalue()


def give_all():
    """The commands in commands.json, one after the other in the same processes."""
    from runner.training.distributed.torchrun import leave

    commands = json.loads(Path("commands.json").read_text())
    ended = {name: give(*command) for name, command in commands.items()}
    if os.environ["RANK"] == "0":
        Path("ended.json").write_text(json.dumps(ended))
    sys.exit(leave(0))
