"""torch's Muon on hidden weight matrices, with AdamW on all other parameters."""

from typing import Any

import torch
from torch import nn

Groups = list[dict[str, Any]]


class MuonWithAdamW(torch.optim.Optimizer):
    def __init__(
        self, params: Any, model: nn.Module, muon: dict[str, Any], adamw: dict[str, Any]
    ) -> None:
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        matrices, others = split_for_muon(groups, model)
        # torch's Muon takes two dimensions only, so it is given each kernel as a matrix.
        self._views: list[tuple[torch.Tensor, torch.Tensor]] = []
        for group in matrices:
            views = [p if p.ndim == 2 else p.detach().view(len(p), -1) for p in group["params"]]
            self._views += [
                (p, v) for p, v in zip(group["params"], views, strict=True) if v is not p
            ]
            group["params"] = views
        parts = (torch.optim.Muon, matrices, muon), (torch.optim.AdamW, others, adamw)
        self._parts = [kind(own, **keys) for kind, own, keys in parts if own]
        super().__init__([g for part in self._parts for g in part.param_groups], defaults={})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter, view in self._views:
            # Its memory may have moved, as when something assigns to its `.data`.
            view.data = parameter.detach().view(view.shape)
            view.grad = None if parameter.grad is None else parameter.grad.reshape(view.shape)
        groups = iter(self.param_groups)
        for part in self._parts:
            # Loading a state replaces these, so they are handed over each time.
            part.state, part.param_groups = self.state, [next(groups) for _ in part.param_groups]
            part.step()


def split_for_muon(groups: Groups, model: nn.Module) -> tuple[Groups, Groups]:
    """The parts of these parameter groups that Muon takes, and those that AdamW takes."""
    suited = _suited(model)

    def parts(for_muon: bool) -> Groups:
        each = [[p for p in group["params"] if (p in suited) == for_muon] for group in groups]
        return [group | {"params": own} for group, own in zip(groups, each, strict=True) if own]

    return parts(True), parts(False)


def _suited(model: nn.Module) -> set[nn.Parameter]:
    """Hidden matrices and kernels: not embeddings, nor the output layer if there are others."""
    modules = list(model.modules())
    embeddings = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    matrices = {
        p
        for p in model.parameters()
        if p.ndim >= 2 and 1 < len(p) < p.numel() and p.is_contiguous() and p not in embeddings
    }
    output = {m.weight for m in [m for m in modules if isinstance(m, nn.Linear)][-1:]}
    return matrices - output or matrices
