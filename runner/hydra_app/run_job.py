"""Running a job as Hydra would: with its callbacks, logging and job settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from runner.base.files import writing_to

# Set while a library call runs, so that the calling program keeps its logging set-up.
KEEPS_LOGGING = ContextVar("keeps_logging", default=False)


@contextmanager
def as_hydra_config(config: DictConfig) -> Iterator[None]:
    """Make `config` what `HydraConfig.get()` and `${hydra:...}` read, without copying it."""
    holder: Any = HydraConfig.instance()
    before, holder.cfg = holder.cfg, config
    try:
        yield
    finally:
        holder.cfg = before


def as_hydra_job(
    context: HydraContext, config: DictConfig, folder: Path, work: Callable[[], Any]
) -> JobReturn:
    """Call `work` with Hydra's callbacks, logging, `job.chdir` and `job.env_set` around it."""
    # A worker that was spawned has not set Hydra up.
    version.setbase("1.3")
    setup_globals()
    # `run_job` leaves it read-only, and a job that was requeued comes here again.
    OmegaConf.set_readonly(config.hydra, False)
    key = "hydra.runtime.output_dir"
    OmegaConf.update(config, key, str(folder).replace("${", "\\${"))
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    settings, sets_logging = config.hydra, not KEEPS_LOGGING.get()
    if settings.callbacks or settings.job.chdir or settings.job.env_set or settings.output_subdir:
        return run_job(lambda _: work(), config, key, None, context, sets_logging)
    # `run_job` would copy the config four times, for nobody to read.
    with as_hydra_config(config):
        if sets_logging:
            configure_log(settings.job_logging, settings.verbose)
        return JobReturn(status=JobStatus.COMPLETED, _return_value=work())


def result_of(returned: JobReturn) -> Any:
    if returned.status == JobStatus.FAILED:
        # Not `.return_value`, which prints a line of its own first.
        raise returned._return_value
    return returned.return_value
