"""trainer_state.json of transformers' Trainer. Never training_args.bin, which is a pickle."""

import json
from pathlib import Path

from runner.base.text import read_text
from runner.importers.run_log import RunLog
from runner.tabular.read_table import warn_half_written

_STATE = "trainer_state.json"


def is_log(path: Path) -> bool:
    return path.name == _STATE


def read(folder: Path) -> RunLog | None:
    """From the folder's own state or its last whole checkpoint's, whichever got further."""
    saved = [p for p in folder.glob(f"checkpoint-*/{_STATE}") if p.parent.name[11:].isdigit()]
    saved.sort(key=lambda path: -int(path.parent.name[11:]))
    states = []
    for path in [*folder.glob(_STATE), *saved]:
        try:
            states.append((json.loads(read_text(path)), path in saved))
        except json.JSONDecodeError:
            warn_half_written(path)
            continue
        if path in saved:
            break
    if not states:
        return None
    state, in_checkpoint = max(states, key=lambda each: each[0]["global_step"])
    log = RunLog(folder, "transformers")
    for row in state["log_history"]:
        log.add_metrics(row, row["step"])
    if rates := [row["learning_rate"] for row in state["log_history"] if "learning_rate" in row]:
        log.config["highest_logged_lr"] = max(rates)
    log.config["batch_size"] = state.get("train_batch_size")
    log.add_config(state.get("trial_params") or {})
    if state["global_step"] < (planned := state.get("max_steps") or 0):
        log.ending = f"stopped at step {state['global_step']:,} of {planned:,}"
        log.partial = in_checkpoint
    return log
