"""`python -m runner [-m] key=value ...`, and Hydra's flags that only show something."""

from functools import partial
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from runner import console, ranks
from runner.cli.arguments import Request, read_request
from runner.cli.results import conclude_sweep, run_alone
from runner.config.compose import as_hydra_job, flags_of, folder_at, make_job, resolve, result_of
from runner.config.loader import check_sweeps
from runner.config.overrides import key_of, parse
from runner.config.sections import CompareKeys
from runner.config.settings import read_section, read_settings
from runner.errors import ConfigError, UnknownKeyError
from runner.records.folder import previous_run, removed_if_empty


def main(words: list[str]) -> int:
    request = read_request(words)
    if _show(request):
        return 0
    config = request.compose()
    sweeping = request.flags.multirun or config.hydra.mode == RunMode.MULTIRUN
    context = HydraContext(request.hydra.config_loader, Callbacks(config))
    return (_sweep if sweeping else _run)(request, config, context)


def run_once(overrides: list[str]) -> Path:
    """One run, for `runner.run`. Returns its folder."""
    request = read_request(overrides)
    config = request.compose()
    if request.flags.multirun or config.hydra.mode == RunMode.MULTIRUN:
        raise ConfigError("runner.run trains one run.", "Sweep with python -m runner -m.")
    _run(request, config, HydraContext(request.hydra.config_loader, Callbacks(config)))
    return Path(config.hydra.runtime.output_dir)


def _run(request: Request, config: DictConfig, context: HydraContext) -> int:
    check_sweeps(list(map(parse, request.overrides)), RunMode.RUN)
    config.hydra.mode = RunMode.RUN
    folder = _agreed_folder(config, "hydra.run.dir")
    job = make_job(config, flags_of(context), folder)
    if ranks.world_size() == 1:
        previous_run(job)
    context.callbacks.on_run_start(config=config, config_name=request.config_name)
    with removed_if_empty(folder):
        returned = as_hydra_job(context, config, folder, partial(run_alone, job))
    context.callbacks.on_run_end(
        config=config, config_name=request.config_name, job_return=returned
    )
    return int(result_of(returned))


def _agreed_folder(config: DictConfig, key: str) -> Path:
    """Each of torchrun's processes reads its own clock for ${now}, so all take rank 0's."""
    if ranks.world_size() > 1:
        from runner.training.processes import join

        folder_at(config, key)
        OmegaConf.set_cache(config, join().lead(lambda: OmegaConf.get_cache(config)))
    return folder_at(config, key)


def _sweep(request: Request, config: DictConfig, context: HydraContext) -> int:
    from runner.sweep.elsewhere import train_elsewhere

    config.hydra.mode = RunMode.MULTIRUN
    config.hydra.overrides.hydra.append("hydra.mode=MULTIRUN")
    folder = _agreed_folder(config, "hydra.sweep.dir")
    typed = set(map(key_of, request.overrides))
    if "hydra.run.dir" in typed and "hydra.sweep.dir" not in typed:
        console.warn("hydra.run.dir has no effect on a sweep. Its folder is hydra.sweep.dir.")
    keys = read_section(CompareKeys, resolve(config, ["compare"]), "compare")

    def sweep() -> None:
        context.callbacks.on_multirun_start(config=config, config_name=request.config_name)
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context,
            task_function=partial(train_elsewhere, flags_of(context)),
            config=config,
        )
        sweeper.sweep([word for word in request.overrides if not parse(word).is_hydra_override()])
        context.callbacks.on_multirun_end(config=config, config_name=request.config_name)

    with removed_if_empty(folder):
        return conclude_sweep(sweep, folder, keys)


def _show(request: Request) -> bool:
    hydra, flags, name = request.hydra, request.flags, request.config_name
    if flags.help:
        flags.overrides = request.overrides
        hydra.app_help(name, request.parser, flags)
    elif flags.hydra_help:
        hydra.hydra_help(name, request.parser, flags)
    elif flags.cfg:
        try:
            read_settings(resolve(request.compose()))
        except UnknownKeyError:
            raise
        except ConfigError:
            pass  # An unfinished config may be shown; a misspelt key would look accepted.
        hydra.show_cfg(name, request.overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.info:
        hydra.show_info(flags.info, name, request.overrides)
    elif flags.shell_completion:
        hydra.shell_completion(name, request.overrides)
    else:
        return False
    return True
