"""Exporting and loading a model's `state_dict`, without frozen weights if so asked."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from runner.base.errors import ConfigError


class ModelState:
    def __init__(self, model: torch.nn.Module, only_trainable: bool) -> None:
        self._model, self._only_trainable = model, only_trainable
        self._frozen = {
            name: (parameter, parameter._version)
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }

    def export(self) -> dict[str, Any]:
        state = self._model.state_dict()
        for name in self._unchanged_frozen() if self._only_trainable else ():
            state.pop(name, None)
        return state

    def load(self, saved: dict[str, Any]) -> None:
        ours, frozen = self._model.state_dict(), self._unchanged_frozen()
        mismatched = [name for name in ours if name not in saved and name not in frozen]
        for name, value in saved.items():
            sized = isinstance(ours.get(name), torch.Tensor) and not is_lazy(ours[name])
            if name not in ours or (sized and ours[name].shape != value.shape):
                mismatched.append(name)
        if mismatched:
            raise ConfigError(
                f"The checkpoint does not fit the model: {', '.join(mismatched[:5])} differ.",
                "Put the model's code back as it was when the run began.",
            )
        self._model.load_state_dict(saved, strict=False)

    def require_still_frozen(self) -> None:
        for name, (parameter, _) in self._frozen.items():
            if parameter.requires_grad and parameter.grad is not None:
                raise ConfigError(
                    f"{name} was unfrozen during the run, but no optimizer holds it.",
                    "Leave it trainable, and set its .grad to None in on_before_optimize "
                    "while it should stay still.",
                )

    def _unchanged_frozen(self) -> set[str]:
        """Frozen weights that nothing has written to. Building the model again restores them."""
        return {
            name
            for name, (parameter, version) in self._frozen.items()
            if not parameter.requires_grad and parameter._version == version
        }
