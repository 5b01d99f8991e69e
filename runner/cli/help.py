"""Each command's --help. The descriptions of keys are the comments in conf/config.yaml."""

import re
import textwrap
from typing import NamedTuple

from runner.schema.builtin_options import BUILT_IN


class Help(NamedTuple):
    usage: str
    description: str
    # Whole keys, or sections such as `study.`.
    keys: tuple[str, ...]
    examples: tuple[str, ...]


_KEY_AND_COMMENT = re.compile(r"^  (\w+): (.*?)(?: +# (.*))?$", re.MULTILINE)
_KEYS_OF_A_RUN = "It takes every key of a run too: `python -m runner --help` lists those."

HELP = {
    "study": Help(
        "[key=value ...] [-- COMMAND ...]",
        "Find the best schedule, and whether the difference is real. Each value of a swept key is "
        "an entry. The study tunes each entry's learning rate, recommends an entry, and says how "
        "much better any other could be. A key with an interval is tuned too, and each model or "
        "data set is a task with its own verdict. With a COMMAND it runs your own script, and "
        "fills in {lr}, {seed}, {dir}, {length} and each {key} that you give. Without one it "
        f"trains with our loop. {_KEYS_OF_A_RUN}",
        (
            "study.",
            "compare.metric",
            "compare.mode",
            "compare.by",
            "sweep.workers",
            "sweep.fail_fast",
        ),
        (
            "scheduler=cosine,wsd,linear model=mlp study.max_runs=15",
            "optimizer=sgd,muon 'optimizer.weight_decay=tag(log,interval(0.0001,1))' model=mlp,cnn",
            "trainer.max_steps=50000 study.max_length=0.1",
            "scheduler=a,b -- python train.py --lr {lr} --seed {seed} --schedule {scheduler}",
        ),
    ),
    "-m": Help(
        "[key=a,b ...]",
        "Sweep: train every combination of the listed values, then rank the results and write a "
        f"report into hydra.sweep.dir. {_KEYS_OF_A_RUN}",
        ("sweep.", "compare."),
        ("scheduler=cosine,wsd optimizer.lr=0.01,0.03 seed=0,1,2",),
    ),
    "preview": Help(
        "[key=value ...]",
        "Draw the schedules of a run or a sweep, in the terminal and to a PNG, and say how many "
        f"runs and updates it would take. It trains nothing. {_KEYS_OF_A_RUN}",
        ("scheduler.",),
        ("scheduler=one_cycle,cosine,wsd scheduler.warmup=2ep",),
    ),
    "find-lr": Help(
        "[key=value ...] [--start RATE] [--end RATE] [--steps N]",
        "Raise the learning rate exponentially until the loss blows up. Then plot the loss against "
        f"the rate, and suggest a rate and a sweep around it. {_KEYS_OF_A_RUN}",
        (),
        ("model=mlp optimizer=sgd",),
    ),
    "compare": Help(
        "PATH [PATH ...] [key=value ...] [options]",
        "Rank finished runs, ours or another trainer's, and write a report. It trains nothing, and "
        "runs no code from them. With compare.forecast={KEY:VALUE}, it forecasts the best rate and "
        "score at that value, from runs at smaller ones.",
        ("compare.mode", "compare.tune", "compare.by"),
        (
            "outputs/SWEEP --metric val/acc",
            "runs.csv --entry scheduler --lr learning_rate",
            "runs.csv 'compare.forecast={steps:200000}'",
        ),
    ),
    "status": Help(
        "DIR",
        "Show where a study stands: its answer so far, its cost, what is running and the time "
        "left. It changes nothing, and does not disturb a study that is running.",
        (),
        ("outputs/STUDY",),
    ),
    "resume": Help(
        "DIR [key=value ...]",
        "Finish a run, a sweep or a study that was stopped, or that has failed runs. It runs the "
        "code that the folder's config names. It takes keys that leave the experiment as it is.",
        ("trainer.device", "sweep.workers", "study.max_runs"),
        ("outputs/RUN trainer.device=cpu", "outputs/STUDY study.max_runs=100"),
    ),
}


def keys_and_examples(command: str) -> str:
    wanted, lines = HELP[command].keys, []
    for key, default, description in _described_keys():
        if key in wanted or key.partition(".")[0] + "." in wanted:
            start = f"  {key}={default.replace(' ', '')}".ljust(29) + " "
            lines += textwrap.wrap(start + description, 100, subsequent_indent=" " * 30)
    if lines:
        lines = ["keys, with their defaults:", *lines, ""]
    examples = [f"  python -m runner {command} {words}" for words in HELP[command].examples]
    return "\n".join([*lines, "examples:", *examples])


def _described_keys() -> list[tuple[str, str, str]]:
    text = (BUILT_IN / "config.yaml").read_text("utf-8")
    return [
        (f"{section}.{name}", default, description)
        for section, body in re.findall(r"^(\w+):\n((?: .*\n)+)", text, re.MULTILINE)
        for name, default, description in _KEY_AND_COMMENT.findall(body)
    ]
