"""The default learning rates that a data option gives the optimizers, under `suited_lr`."""

from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.same_experiment import flatten
from runner.schema.builtin_options import options_of


def pop_default_rates(config: DictConfig) -> DictConfig:
    """Fill in the keys that refer to `suited_lr`, then remove it from the config and return it."""
    for key, value in flatten(OmegaConf.to_container(config)):  # type: ignore[arg-type]
        if isinstance(value, str) and value.startswith("${oc.select:suited_lr."):
            OmegaConf.update(config, key, OmegaConf.select(config, key))
    with open_dict(config):
        return OmegaConf.create({"suited_lr": config.pop("suited_lr", None)})


def set_group_rates(config: DictConfig, default_rates: DictConfig) -> None:
    """Give a parameter group's `optimizer: NAME` the rate that `optimizer=NAME` would have."""
    node = config._get_node("param_groups", validate_access=False)
    groups: Any = OmegaConf.to_container(node) if isinstance(node, DictConfig) else None
    for label, group in groups.items() if isinstance(groups, dict) else ():
        keys = group.get("optimizer") if isinstance(group, dict) else None
        keys = {"name": keys} if isinstance(keys, str) else keys
        if not isinstance(keys, dict) or keys.keys() & {"lr", "_target_"}:
            continue
        default = options_of("optimizer").get(str(keys.get("name")), {}).get("lr")
        if "${" in str(default):
            rate = OmegaConf.merge(default_rates, {"lr": default}).lr
            with open_dict(config):
                config.param_groups[label].optimizer = {**keys, "lr": rate}
