"""Each command's flags. Its code is imported when it runs, so `compare` never loads torch."""

from collections.abc import Callable

from runner.base.errors import ConfigError, closest
from runner.base.files import absolute
from runner.base.garbage_collection import importing
from runner.cli.parser import CommandParser, own_words, refuse_mistyped_command, show_help_if_asked


def launch(words: list[str]) -> int:
    if {"-m", "--multirun"} & {*words}:
        show_help_if_asked("-m", words)
    refuse_mistyped_command(words, COMMANDS)

    with importing():
        from runner.api.launch import launch

    return launch(words)


def study(words: list[str]) -> int:
    show_help_if_asked("study", words)
    if "--" in words:
        CommandParser("study").refuse([w for w in own_words(words) if w.startswith("-")], words)

    with importing():
        from runner.api.study import study_command

    return study_command(words)


def preview(words: list[str]) -> int:
    show_help_if_asked("preview", words)

    from runner.api.preview import preview

    return preview(words)


def compare(words: list[str]) -> int:
    parser = CommandParser("compare")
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
    arguments = parser.parse(words)

    from runner.api.compare_runs import compare_folders
    from runner.hydra_app.parse_overrides import single_value
    from runner.importers.guess_columns import ImportOptions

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
    parser = CommandParser("find-lr")
    parser.add_argument("--start", type=float, default=1e-6, help="the first rate (1e-6)")
    parser.add_argument("--end", type=float, default=100, help="the last rate (100)")
    parser.add_argument("--steps", type=int, default=400, help="the most updates (400)")
    parser.allow_abbrev = False
    limits, words = parser.parse_known_args(words)
    # Hydra reads the rest, and would not know to suggest these.
    flags = [word for word in words if word.startswith("--")]
    parser.refuse([flag for flag in flags if closest(flag[2:], vars(limits))], words)

    from runner.api.find_lr import find_lr

    return find_lr(words, limits.start, limits.end, limits.steps)


def resume(words: list[str]) -> int:
    parser = CommandParser("resume")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("keys", nargs="*", metavar="key=value", help="such as trainer.device=cpu")
    arguments = parser.parse(words)

    from runner.api.resume import resume

    return resume(arguments.folder, arguments.keys)


def status(words: list[str]) -> int:
    parser = CommandParser("status")
    parser.add_argument("folder", metavar="DIR")
    arguments = parser.parse(words)

    from runner.study.status import print_status

    print_status(absolute(arguments.folder))
    return 0


COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "compare": compare,
    "find-lr": find_lr,
    "preview": preview,
    "resume": resume,
    "status": status,
    "study": study,
}
