"""The keys of Hydra's submitit_slurm launcher, as plain values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.base.errors import ConfigError
from runner.base.secrets import hide
from runner.config.overrides import key_of, literal
from runner.hydra_app.config_loader import start_loader
from runner.hydra_app.config_to_job import folder_at, resolving
from runner.hydra_app.parse_overrides import normalize_override
from runner.hydra_app.secrets import reveal_override

SLURM_LAUNCHER = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"


def slurm_keys(master: DictConfig, folder: Path) -> dict[str, Any] | None:
    if master.hydra.launcher._target_ != SLURM_LAUNCHER:
        return None
    with resolving(master):
        keys: Any = OmegaConf.to_container(master.hydra.launcher, resolve=True)
    del keys["_target_"]
    # Relative to the sweep's folder if it lies there, so that the folder can be moved.
    logs = folder_at(master, "hydra.launcher.submitit_folder")
    logs = logs.relative_to(folder) if logs.is_relative_to(folder) else logs
    return {**hide(keys), "submitit_folder": str(logs)}


def slurm_keys_of(overrides: Sequence[str], folder: Path) -> dict[str, Any]:
    """For a user's command. No config.yaml is read: the one in their conf/ may be their own."""
    words = [reveal_override(normalize_override(word)) for word in overrides]
    words.append(f"hydra.sweep.dir={literal(str(folder))}")
    loader = start_loader(None, None)

    def composed(given: list[str]) -> dict[str, Any]:
        if keys := slurm_keys(loader.load_configuration(None, given, RunMode.MULTIRUN), folder):
            return keys
        raise ConfigError(
            "The only launcher that a study of a command takes is SLURM's.",
            "Write hydra/launcher=submitit_slurm, or set sweep.workers for this machine.",
        )

    # First, since Hydra would only say that another launcher lacks these keys.
    composed([word for word in words if not key_of(word).startswith("hydra.launcher.")])
    return composed(words)
