"""trainer_state.json of transformers' Trainer. Never training_args.bin, which is a pickle."""

import json
import math
from pathlib import Path
from typing import Any

from runner.base.read_text import read_text
from runner.importers.run_log import RunLog
from runner.tabular.read_table import warn_half_written

_STATE = "trainer_state.json"


def is_log(path: Path) -> bool:
    return path.name == _STATE


def read(folder: Path) -> RunLog | None:
    if not (states := _read_states(folder)):
        return None
    path, state = max(states.items(), key=lambda item: item[1]["global_step"])
    log, step, history = RunLog(folder, "transformers"), state["global_step"], state["log_history"]
    for row in history:
        log.add_metrics(row, row["step"])
    log.last_step = step
    if rates := [row["learning_rate"] for row in history if "learning_rate" in row]:
        log.config["highest_logged_lr"] = max(rates)
    log.config["batch_size"] = state.get("train_batch_size")
    log.add_config(state.get("trial_params") or {})

    # Scripts call `save_metrics` after a last evaluation that the state does not have.
    if (saved := folder / "eval_results.json").is_file():
        final = json.loads(read_text(saved))
        if abs(final.get("epoch", math.inf) - (state.get("epoch") or 0)) <= 0.01:
            log.add_metrics({k: v for k, v in final.items() if log.steps.get(k) != step}, step)
    in_checkpoint = path.parent.name.startswith("checkpoint-")
    evaluated = max((at for name, at in log.steps.items() if name[:5] == "eval_"), default=step)
    if step < (planned := state.get("max_steps") or 0):
        log.ending, log.partial = f"stopped at step {step:,} of {planned:,}", in_checkpoint
    elif in_checkpoint and evaluated < step and _evaluates_after_saving(state, evaluated):
        log.partial = True
        log.ending = (
            f"was saved before the last evaluation, so its score from step {evaluated:,} of "
            f"{step:,} is not final (call trainer.save_state() after training)"
        )
    return log


def _read_states(folder: Path) -> dict[Path, Any]:
    """The folder's own state, and that of its last checkpoint that is whole."""
    saved = [p for p in folder.glob(f"checkpoint-*/{_STATE}") if p.parent.name[11:].isdigit()]
    saved.sort(key=lambda path: -int(path.parent.name[11:]))
    states = {}
    for path in [*folder.glob(_STATE), *saved]:
        try:
            states[path] = json.loads(read_text(path))
        except json.JSONDecodeError:
            warn_half_written(path)
            continue
        if path in saved:
            break
    return states


def _evaluates_after_saving(state: Any, evaluated: float) -> bool:
    """True of eval_strategy="epoch", which the state does not record, but its evaluations show."""
    epoch = next(row.get("epoch") for row in state["log_history"] if row["step"] == evaluated)
    at_an_epochs_end = epoch is not None and epoch % 1 == 0
    return bool(at_an_epochs_end or evaluated % (state.get("eval_steps") or 1))
