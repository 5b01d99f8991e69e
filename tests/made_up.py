"""Run folders with chosen results, written as docs/outputs.md describes them."""

import json
import math

import yaml


def write_run(folder, scheduler="cosine", lr=0.01, seed=0, *, name=None, steps=20, **results):
    """`results` are `val`, `test` (losses), `val_acc`, `test_acc`, `status` and config sections."""
    folder.mkdir(parents=True)
    config = {
        "seed": seed,
        "data": {"_target_": "runner.data.mnist1d"},
        "model": results.get("model", {"_target_": "runner.models.cnn"}),
        "task": {"_target_": "runner.tasks.classification"},
        "optimizer": {"_target_": "runner.optim.sgd", "lr": lr, **results.get("optimizer", {})},
        "scheduler": {"_target_": f"runner.schedules.{scheduler}", **results.get("keys", {})},
        "trainer": {"max_steps": steps, "batch_size": 10},
    }
    metrics = {"train/loss": 0.1, "train/acc": 0.9}
    for split in ("val", "test"):
        if split in results:
            metrics[f"{split}/loss"] = results[split]
            metrics[f"{split}/acc"] = results.get(f"{split}_acc", 1 / (1 + results[split]))
    summary = {
        "format": 1,
        "status": results.get("status", "completed"),
        "steps": steps,
        "planned_steps": steps,
        "seed": seed,
        "metrics": metrics,
        "train_examples": 360,
        "planned_examples": 10 * steps,
        "origin": {"choices": {"scheduler": name or scheduler}},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "summary.json").write_text(json.dumps(summary))
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            loss = results.get("val", 1) + 2 * math.exp(-5 * step / steps)
            row = {"step": step, "epoch": 1 + step // 36, "lr": lr * (1 - step / steps)}
            for kind in ("train/cur_", "train/", *["val/"] * (step % 36 == 0 or step == steps)):
                row |= {
                    f"{kind}loss": loss * (1 + math.sin(step + seed) / 9),
                    f"{kind}acc": 1 / (1 + loss),
                }
            file.write(json.dumps({**row, "train/grad_norm": loss / 3}) + "\n")
