"""Putting a schedule's rate into an optimizer."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch


class RateSetter:
    """Sets each group's rate, keeping the ratios that the groups had when it was made."""

    def __init__(self, optimizer: torch.optim.Optimizer, peak: float, keys: Iterable[str]) -> None:
        self._optimizer = optimizer
        self._configured = [dict(group) for group in optimizer.param_groups]
        self._keys = set(keys)
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        # A tensor holds the peak only to its own precision; that is no ratio.
        self._ratios = [
            1.0 if not peak or abs(rate / peak - 1) < 1e-6 else rate / peak for rate in rates
        ]

    def __call__(self, rate: float) -> None:
        for group, ratio in zip(self._optimizer.param_groups, self._ratios, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                # A new tensor: groups that took the default share one.
                group["lr"] = torch.full_like(group["lr"], rate * ratio)
            else:
                group["lr"] = rate * ratio

    def load_optimizer(self, saved: Mapping[str, Any]) -> None:
        """Take an optimizer's memory, keeping this run's settings: a branch may have its own."""
        groups = [
            {**theirs, **{key: ours[key] for key in ours.keys() & {*self._keys, "fused"}}}
            for theirs, ours in zip(saved["param_groups"], self._configured, strict=True)
        ]
        self._optimizer.load_state_dict({**saved, "param_groups": groups})
