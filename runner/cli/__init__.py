"""Words to commands; errors to messages and an exit status."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from runner import console, ranks, signals
from runner.errors import RunnerError, Stopped
from runner.files import showing_from_here

# Each is a module here, imported only when it is asked for: `compare` must not pay for torch.
_COMMANDS = ("compare", "find-lr", "preview", "resume")


def main(words: Sequence[str]) -> int:
    return ranks.leave(_dispatch(words))


def _dispatch(words: Sequence[str]) -> int:
    name, words = (words[0], words[1:]) if words and words[0] in _COMMANDS else ("launch", words)
    try:
        with signals.raising(), showing_from_here():
            return int(import_module(f"runner.cli.{name.replace('-', '_')}").main(list(words)))
    except Stopped as stopped:
        return stopped.exit_status
    except RunnerError as error:
        console.report(error)
        return error.exit_status
    except BrokenPipeError:
        # As under `| head`. Python would complain again when it flushes on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        console.report(error)
        return 1
