"""Hydra's private modules are what we expect, and only one file uses them."""

import inspect
import pkgutil
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.overrides import quote

from support import PROJECT

SOURCES = sorted((PROJECT / "runner").rglob("*.py"))

# What we use of Hydra's private parts, with the parameters that we pass.
PRIVATE = {
    "callbacks:Callbacks": "config",
    "hydra:Hydra": "task_name config_loader",
    "hydra:Hydra.app_help": "self config_name args_parser args",
    "hydra:Hydra.hydra_help": "self config_name args_parser args",
    "hydra:Hydra.show_cfg": "self config_name overrides cfg_type package resolve",
    "hydra:Hydra.show_info": "self info config_name overrides",
    "hydra:Hydra.shell_completion": "self config_name overrides",
    "utils:get_args_parser": "",
    "utils:create_config_search_path": "search_path_dir",
    "config_loader_impl:get_overrides_dirname": "overrides exclude_keys item_sep kv_sep",
    "config_loader_impl:ConfigLoaderImpl": "config_search_path",
    "config_loader_impl:ConfigLoaderImpl._apply_overrides_to_config": "overrides cfg",
    "config_loader_impl:ConfigLoaderImpl._load_configuration_impl": (
        "self config_name overrides run_mode from_shell validate_sweep_overrides"
    ),
}


@pytest.mark.parametrize(("name", "parameters"), PRIVATE.items(), ids=list(PRIVATE))
def test_hydras_private_parts_are_where_we_expect_them(name, parameters):
    fix = f"This Hydra has changed hydra._internal.{name}. Adapt runner/hydra_app/config_loader.py."
    try:
        found = pkgutil.resolve_name(f"hydra._internal.{name}")
    except (ImportError, AttributeError):
        pytest.fail(fix, pytrace=False)
    wanted = parameters.split()
    assert list(inspect.signature(found).parameters)[: len(wanted)] == wanted, fix


def test_one_file_uses_hydras_private_modules_and_all_its_uses_are_watched():
    sources = [*SOURCES, *(PROJECT / "hydra_plugins").glob("*.py")]
    (user,) = (path for path in sources if "_internal" in re.findall(r"\w+", path.read_text()))
    assert user.name == "config_loader.py"
    for module, names in re.findall(r"from hydra._internal.(\w+) import (.*)", user.read_text()):
        assert {f"{module}:{name}" for name in names.split(", ")} <= PRIVATE.keys()


@given(st.text("a \\'\",\n"))
def test_hydra_reads_back_what_we_quote(text):
    from runner.hydra_app.parse_overrides import parse

    assert parse(f"key={quote(text)}").value() == text
