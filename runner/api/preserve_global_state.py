"""Restoring the caller's random generators and logging after training inside their program."""

import logging
import random
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from runner.base.errors import Stopped
from runner.hydra_app.run_job import KEEPS_LOGGING


@contextmanager
def preserve_global_state() -> Iterator[None]:
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    # Hydra would close the caller's handlers.
    token = KEEPS_LOGGING.set(bool(handlers))
    states = random.getstate(), np.random.get_state()
    # Reading a GPU's generator would start CUDA. A run that starts it restores its own GPU's.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    except Stopped as stopped:
        if stopped.args[0] == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        KEEPS_LOGGING.reset(token)
        root.setLevel(level)
        root.handlers[:] = handlers
