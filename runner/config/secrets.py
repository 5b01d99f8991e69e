"""Which of a config's values are replaced by stand-ins, and how runs are still told apart."""

import os
import re
from collections.abc import Mapping
from typing import Any

from runner.base import secrets
from runner.base.credentials import NUMBER, is_credential, url_passwords
from runner.base.errors import ConfigError
from runner.schedules.schedule import SharedKeys
from runner.schema.keys import OptionalText, Text, keys_of
from runner.schema.parts import built_in_target

_PASSED_TO_TARGETS = ("data", "model", "task", "optimizer", "scheduler", "callbacks", "metrics")
# Hydra and the runner read these themselves, and would not put a secret back.
NEVER_HIDDEN = ("defaults", "hydra", "study", "compare")


def hide_config(config: Mapping[Any, Any]) -> dict[Any, Any]:
    return {k: v if k in NEVER_HIDDEN else secrets.hide(v, str(k)) for k, v in config.items()}


def keeps_reference(config: Mapping[str, Any], key: str, value: str, reference: str) -> bool:
    """Whether a value from the environment is stored as `${oc.env:NAME}`.

    All are, except the settings that a comparison needs: numbers, and the runner's own keys.
    """
    if any(_is_credential(key, variable) for variable in secrets.REFERENCE.findall(reference)):
        return True
    section, _, rest = key.partition(".")
    name, values = rest.partition(".")[0], config[section]
    if section not in _PASSED_TO_TARGETS or key.endswith("_target_") or NUMBER.fullmatch(value):
        return False
    if section == "metrics":
        return "." in rest and not key.endswith(".name")
    if not isinstance(values, Mapping) or (section == "scheduler" and name in keys_of(SharedKeys)):
        return False
    if target := built_in_target(section, str(values.get("_target_"))):
        found = keys_of(target).get(name) if section in ("data", "model") else None
        return bool(found and found.annotation in (Text, OptionalText))
    return True


def digests(leaves: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each variable that a flattened config refers to, so that a change shows.

    A credential has none: it may be renewed, and the run stays the same.
    """
    found = {}
    for key, text in ((key, str(value)) for key, value in leaves.items()):
        passwords = [text[start:end] for start, end in url_passwords(text)]
        for variable in filter(os.environ.__contains__, secrets.REFERENCE.findall(text)):
            if not _is_credential(key, variable) and f"${{oc.env:{variable}}}" not in passwords:
                found[variable] = _digest(variable)
    return found


def identify(value: Any, stored: Mapping[str, str], by_value: bool) -> Any:
    """`value` with what tells its variables' values apart: a digest after each reference or,
    `by_value`, the value itself where it is still what it was."""

    def replace(match: re.Match[str]) -> str:
        if (variable := match[1]) not in stored:
            return match[0]
        if by_value and _is_unchanged(variable, stored[variable]):
            return str(secrets.hide(os.environ[variable]))
        return f"{match[0]}#{stored[variable]}"

    if isinstance(value, dict):
        return {key: identify(item, stored, by_value) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(identify(item, stored, by_value) for item in value)
    return secrets.REFERENCE.sub(replace, value) if isinstance(value, str) else value


def require_unchanged(stored: Mapping[str, str]) -> None:
    for variable, digest in stored.items():
        if not _is_unchanged(variable, digest):
            problem = "has changed" if variable in os.environ else "is not set"
            raise ConfigError(
                f"The run was given the environment variable {variable}, which {problem}.",
                "Set it to what it was, or start a run in another folder.",
            )


def _is_unchanged(variable: str, digest: str) -> bool:
    return variable in os.environ and _digest(variable) == digest


def _digest(variable: str) -> str:
    """Without a URL's password, which may be renewed."""
    return secrets.digest(secrets.PLACEHOLDER.sub("", secrets.hide(os.environ[variable])))


def _is_credential(key: str, variable: str) -> bool:
    value = os.environ.get(variable, "")
    return any(is_credential(name, value) for name in (*key.split("."), variable))
