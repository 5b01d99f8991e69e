"""Each command's flags. Its code is imported when it runs, so `compare` never loads torch."""

import argparse
from collections.abc import Callable

from runner.base.errors import ConfigError


def launch(words: list[str]) -> int:
    from runner.api.launch import launch

    return launch(words)


def study(words: list[str]) -> int:
    from runner.api.study import study_command

    return study_command(words)


def preview(words: list[str]) -> int:
    from runner.api.preview import preview

    return preview(words)


def compare(words: list[str]) -> int:
    from runner.api.compare_runs import compare_folders
    from runner.hydra_app.parse_overrides import single_value
    from runner.importers.guess_columns import ImportOptions

    parser = argparse.ArgumentParser(
        prog="python -m runner compare",
        description="Compare runs on disk, ours or another trainer's. This runs no code from them.",
        epilog="The keys compare.mode=, compare.tune= and compare.by= may be given too.",
    )
    parser.add_argument(
        "folders", nargs="+", metavar="PATH", help="a run, a sweep, logs or a table"
    )
    parser.add_argument("--out", metavar="DIR", help="by default a new folder in outputs/")
    parser.add_argument("--metric", help="such as val/acc; by default the sweep's own")
    parser.add_argument("--entry", action="append", help="the columns or keys that make an entry")
    parser.add_argument("--lr", help="the column or key of the rate")
    parser.add_argument("--seed", help="the column or key of the seed")
    parser.add_argument("--pattern", help="keys from the path: '{scheduler}_lr{lr}_s{seed}'")
    parser.add_argument("--decimal", choices=".,", help="the mark that begins a table's decimals")
    arguments = parser.parse_intermixed_args(words)
    names, given = [], {}
    for word in arguments.folders:
        if not (word.startswith("compare.") and "=" in word):
            names.append(word)
        elif pair := single_value(word):
            given[pair[0].removeprefix("compare.")] = pair[1]
        else:
            raise ConfigError(f"{word} holds several values.", "Use [a,b].")
    flags = {name: vars(arguments)[name] for name in ("metric", "lr", "seed", "pattern", "decimal")}
    hints = ImportOptions(entry=",".join(arguments.entry or ()) or None, **flags)
    compare_folders(names, given, arguments.out, words, hints)
    return 0


def find_lr(words: list[str]) -> int:
    from runner.api.find_lr import find_lr

    parser = argparse.ArgumentParser(
        prog="python -m runner find-lr",
        description="Raise the rate exponentially until the loss blows up. Takes overrides.",
        allow_abbrev=False,
    )
    parser.add_argument("--start", type=float, default=1e-6, help="the first rate (1e-6)")
    parser.add_argument("--end", type=float, default=100, help="the last rate (100)")
    parser.add_argument("--steps", type=int, default=400, help="the most updates (400)")
    limits, words = parser.parse_known_args(words)
    return find_lr(words, limits.start, limits.end, limits.steps)


def resume(words: list[str]) -> int:
    from runner.api.resume import resume

    parser = argparse.ArgumentParser(
        prog="python -m runner resume",
        description="Finish a run, a sweep or a study. This runs the code that its config names.",
    )
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("keys", nargs="*", metavar="key=value", help="such as trainer.device=cpu")
    arguments = parser.parse_args(words)
    return resume(arguments.folder, arguments.keys)


COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "compare": compare,
    "find-lr": find_lr,
    "preview": preview,
    "resume": resume,
    "study": study,
}
