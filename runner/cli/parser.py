"""A command's argument parser, which has its help, and suggests what a mistake meant."""

import argparse
import textwrap
from collections.abc import Collection, Sequence
from typing import NoReturn

from runner.base.errors import ConfigError, closest
from runner.cli.help import HELP, keys_and_examples

# What people type in place of a command, and what to type instead.
_NO_COMMANDS = {"run": [], "train": [], "sweep": ["-m"], "multirun": ["-m"], "tune": ["study"]}
_NO_COMMANDS |= {"help": ["--help"], "version": ["--version"]}


class HelpShown(Exception):
    pass


class CommandParser(argparse.ArgumentParser):
    def __init__(self, command: str) -> None:
        super().__init__(
            prog=f"python -m runner {command}",
            usage=f"%(prog)s {HELP[command].usage}",
            description=textwrap.fill(HELP[command].description, 100),
            epilog=keys_and_examples(command),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def parse(self, words: list[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_intermixed_args(words)
        self.refuse(unknown, words)
        return arguments

    def refuse(self, unknown: Sequence[str], words: Sequence[str]) -> None:
        if unknown:
            from runner.config.suggestions import unknown_flag
            from runner.hydra_app.secrets import hide_words

            hidden = hide_words(words)
            flag = hidden[words.index(unknown[0])]
            raise unknown_flag(flag, hidden, self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}.", f"See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown


def show_help_if_asked(command: str, words: Sequence[str]) -> None:
    """For the commands whose flags Hydra reads."""
    if {"-h", "--help"} & {*own_words(words)}:
        CommandParser(command).parse(["--help"])


def own_words(words: Sequence[str]) -> Sequence[str]:
    """Those after `--` are the user's command."""
    return words[: words.index("--")] if "--" in words else words


def refuse_mistyped_command(words: Sequence[str], commands: Collection[str]) -> None:
    """Raise if a word that is no override, no flag and no flag's value resembles a command."""
    for index, word in enumerate(own_words(words)):
        follows_flag = index and words[index - 1].startswith("-") and words[index - 1] != "-m"
        if follows_flag or "=" in word or word.startswith(("-", "~")):
            continue
        if meant := closest(word, [*commands, *_NO_COMMANDS]):
            from runner.config.overrides import command
            from runner.hydra_app.secrets import hide_words

            others = hide_words([*words[:index], *words[index + 1 :]])
            raise ConfigError(
                f"{word} must come first." if word in commands else f"{word} is not a command.",
                f"Did you mean {command([*_NO_COMMANDS.get(meant, [meant]), *others])}?",
            )
