"""The entry point: it picks the command, and turns errors into messages and an exit status."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from runner.base import console, garbage_collection, ranks, signals
from runner.base.errors import RunnerError, Stopped
from runner.base.files import displaying_paths_from_cwd
from runner.cli.commands import COMMANDS, launch
from runner.cli.parser import HelpShown, own_words


def program() -> None:
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        # Under LC_ALL=C, Python could neither read an accent in a key nor open a path with one.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    console.ignore_closed_pipes()
    if ranks.world_size() > 1:
        # Or each rank advises against find_unused_parameters, which is not the user's choice.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch's threads would spin for milliseconds after each kernel. If another program has a
        # core, they then keep the thread that they wait for from running.
        os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    garbage_collection.tune()
    status = main(sys.argv[1:])
    if ranks.world_size() == 1:
        # Or it walks every object once more to exit. But what is frozen is never destroyed, and
        # gloo aborts if its threads outlive Python.
        gc.freeze()
    sys.exit(status)


def installed() -> None:
    """`python -m` finds the user's modules in the working folder, and so must `runner`."""
    sys.path.insert(0, str(Path.cwd()))
    program()


def main(words: Sequence[str]) -> int:
    status = _dispatch(list(words))
    if ranks.world_size() == 1:
        return status
    from runner.training.distributed.torchrun import leave

    return leave(status)


def _dispatch(words: list[str]) -> int:
    if "--version" in own_words(words):
        console.say(f"runner {version('runner')}")
        return 0
    command = COMMANDS[words.pop(0)] if words and words[0] in COMMANDS else launch
    try:
        with signals.raising(), displaying_paths_from_cwd():
            return command(words)
    except HelpShown:
        return 0
    except Stopped as stopped:
        return stopped.exit_status
    except Exception as error:
        console.report(error)
        return error.exit_status if isinstance(error, RunnerError) else 1
