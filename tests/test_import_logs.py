"""`compare` on other trainers' logs, written here by the real libraries."""

import argparse
import csv
import json
import logging
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from pytest import approx
from torch.utils.data import DataLoader

from runner.importers import formats
from runner.importers.external_runs import add_external_runs
from runner.importers.find_logs import find_logs
from runner.importers.guess_columns import ImportOptions
from runner.importers.printed_score import find_score
from runner.store.results import Found

from support import launch

GRID = [
    (name, lr, seed) for name in ("cosine", "linear") for lr in (0.001, 0.01) for seed in (0, 1)
]


def final(name, lr, seed):
    """Exact in single precision."""
    return 0.25 + (name == "linear") * (0.5 + seed / 64) + (lr < 0.01) + seed / 32


@pytest.fixture
def compare(cli):
    def call(*words, status=0):
        result = cli("compare", *words, "--out", "out", folder=Path("out"))
        assert result.status == status, result.err
        return result

    return call


def assert_read_back(result):
    found = {label: (e["lr"], e["n"], e["mean"]) for label, e in result.entries.items()}
    assert found == {"cosine": (0.01, 2, 0.25 + 1 / 64), "linear": (0.01, 2, 0.75 + 3 / 128)}


def reasons(result):
    return [run["reason"] for run in result.comparison["excluded"]]


class Explodes:
    def __reduce__(self):
        return Path("exploded").touch, ()


def fit(logger, name, lr, seed, epochs=3, callbacks=()):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, schedule, lr, seed):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            self.log("train_loss", 5.0)
            return self.weight.sum()

        def validation_step(self, batch):
            value = final(name, lr, seed) + 2 - self.current_epoch
            self.log("val_loss", value, batch_size=1, prog_bar=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr)

    keys = {"enable_checkpointing": bool(callbacks), "enable_progress_bar": bool(callbacks)}
    keys |= {"enable_model_summary": False, "callbacks": list(callbacks)}
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            logger=logger, max_epochs=epochs, log_every_n_steps=1, accelerator="cpu", **keys
        )
        trainer.fit(Module(name, lr, seed), DataLoader([1, 2]), DataLoader([1]))


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
@pytest.mark.slow
def test_lightning(compare, logger):
    from lightning.pytorch import loggers

    for run in GRID:
        fit(getattr(loggers, logger)("logs"), *run)
    fit(getattr(loggers, logger)("logs"), "linear", 0.01, 2, epochs=2)
    assert_read_back(result := compare("logs"))
    assert reasons(result) == ["stopped short, at 3 of the others' 5"]

    (path,) = Path("logs/lightning_logs/version_0").glob("[me]*")
    path.write_bytes(path.read_bytes() + b"2,7,0.0")
    assert_read_back(result := compare("logs"))
    assert "half written" in result.err


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
@pytest.mark.slow
def test_the_score_that_lightning_prints(capsys, monkeypatch, bar):
    from lightning.pytorch import callbacks

    monkeypatch.setattr(
        logging.getLogger("lightning.pytorch"), "handlers", [logging.StreamHandler(sys.stdout)]
    )
    # As the loss falls, each of these takes it for getting worse.
    watch = {"monitor": "val_loss", "mode": "max", "verbose": True}
    watchers = [
        callbacks.ModelCheckpoint(filename="{val_loss}", **watch),
        callbacks.EarlyStopping(**watch),
    ]
    fit(False, "cosine", 0.01, 0, callbacks=[getattr(callbacks, bar)(), *watchers])
    assert "was not in top 1" in (output := capsys.readouterr().out)
    assert find_score(output, "val/loss").value == 0.25


@pytest.mark.slow
def test_transformers(compare, capfd):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x).sum() * 0 + self.value}

    for name, lr, seed in GRID:
        model, data = Model(1, 1), [{"x": torch.ones(1), "labels": 0}] * 8
        model.value = final(name, lr, seed)
        args = transformers.TrainingArguments(
            f"runs/{name}_lr{lr}_s{seed}",
            **{"learning_rate": lr, "max_steps": 4, "eval_strategy": "steps", "eval_steps": 2},
            **{"save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True},
        )
        transformers.Trainer(model, args, train_dataset=data, eval_dataset=data).train()
    for path in Path("runs").rglob("training_args.bin"):
        path.write_bytes(pickle.dumps(Explodes()))
    assert "--pattern" in compare("runs", status=2).err
    pattern = ("--pattern", "{scheduler}_lr{lr}_s{seed}")
    assert_read_back(compare("runs", *pattern))
    assert not Path("exploded").exists()

    # As if it had been killed while it saved its last checkpoint.
    state = Path("runs/linear_lr0.001_s1/checkpoint-4/trainer_state.json")
    state.write_text(state.read_text()[:200])
    assert reasons(compare("runs", *pattern)) == ["stopped at step 2 of 4"]

    # The last checkpoint is saved before the evaluation at the end of the epoch.
    keys = {"num_train_epochs": 2, "eval_strategy": "epoch", "use_cpu": True, "report_to": []}
    args = transformers.TrainingArguments("epochs", **keys)
    transformers.Trainer(model, args, train_dataset=data, eval_dataset=data).train()
    assert find_score("".join(capfd.readouterr()), "val/loss").value == approx(model.value, 1e-3)
    assert "not final" in compare("epochs", status=2).err


@pytest.mark.slow
def test_tensorboard_in_several_files_with_hparams_and_pictures(compare):
    from torch.utils.tensorboard import SummaryWriter

    for number, (name, lr, seed) in enumerate(GRID):
        for part, steps in enumerate(([1, 2], [3])):
            with SummaryWriter(f"runs/{number}", filename_suffix=f".{part}") as writer:
                for step in steps:
                    value = final(name, lr, seed) + 3 - step
                    writer.add_scalar("Loss/train", 5, 100 * step)
                    writer.add_scalar("Loss/validation", value, step, new_style=bool(seed))
                    writer.add_image("picture", torch.ones(3, 4, 4), step)
                if part:
                    writer.add_hparams({"schedule": name, "lr": lr, "seed": seed}, {"best": 0})
    assert_read_back(compare("runs"))
    # The training loss counts batches, and the validation loss epochs.
    assert scored_at("runs") == {None}
    result = launch("compare", "runs", python=["-X", "importtime"])
    assert (result.status, result.imported & {"tensorboard", "torch"}) == (0, {"tensorboard"})


def test_wandb(compare):
    import wandb

    # An earlier test's session would write to that test's folder.
    wandb.teardown()
    for name, lr, seed in GRID:
        config = {"optim": {"schedule": name, "lr": lr}, "seed": seed, "long": "x" * 40_000}
        with wandb.init(mode="offline", config=config, settings={"console": "off"}) as run:
            for step in (1, 2, 3):
                for _ in range(1 + (name == "linear")):
                    run.log({"train/loss": 5})
                run.log({"val/loss": final(name, lr, seed) + 3 - step, "epoch": step})
                if step < 3:
                    run.summary["val_error"] = final(name, lr, seed) + 2 - step
    config = {"optim": {"schedule": "cosine", "lr": 1}, "seed": 0}
    run = wandb.init(mode="offline", config=config, settings={"console": "off"})
    run.log({"val/loss": 0.01}, step=3)
    run.finish(exit_code=1)
    wandb.teardown()
    assert_read_back(result := compare("wandb"))
    assert [run["status"] for run in result.comparison["excluded"]] == ["failed"]
    assert_read_back(compare("wandb", "--metric", "val_error"))
    assert scored_at("wandb") == {None}


def test_timm(compare):
    """The layout of `update_summary` and of train.py's args.yaml, in timm 1.0."""
    for number, (name, lr, seed) in enumerate(GRID):
        (folder := Path(f"train/2026050{number}-resnet18-224")).mkdir(parents=True)
        args = {"sched": name, "opt": "sgd", "lr": lr, "lr_base": 0.1, "min_lr": 0, "seed": seed}
        args |= {"warmup_lr": 1e-5, "model": "resnet18", "epochs": 3, "experiment": folder.name}
        (folder / "args.yaml").write_text(yaml.safe_dump(args))
        with (folder / "summary.csv").open("w") as file:
            rows = csv.writer(file)
            for epoch in range(3):
                if epoch != 1:
                    rows.writerow(
                        ["epoch", "train_loss", "eval_loss", "eval_top1", "eval_top5", "lr"]
                    )
                value = final(name, lr, seed) + 2 - epoch
                rows.writerow([epoch, 5, value, 90 - 10 * value, 99, lr / (1 + epoch)])
    assert_read_back(compare("train"))
    best = compare("train", "--metric", "eval_top1").entries["cosine"]
    assert (best["verdict"], best["mean"]) == ("best", approx(90 - 2.5 - 10 / 64))


def test_a_separate_test_joins_the_fit_that_it_follows(compare):
    for number, (name, lr, seed) in enumerate(GRID):
        for stage, value in (("val", 1 + (lr < 0.01)), ("test", final(name, lr, seed))):
            (folder := Path(f"logs/{stage}_{number}")).mkdir(parents=True)
            (folder / "hparams.yaml").write_text(yaml.dump({"sched": name, "lr": lr, "seed": seed}))
            (folder / "metrics.csv").write_text(f"step,{stage}_loss\n9,{value}\n")
    assert_read_back(compare("logs"))


def test_python_objects_in_hparams_are_read_as_text_and_never_built():
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("step,val_loss\n1,0.5\n")
    keys = yaml.dump({"lr": 0.1, "args": argparse.Namespace(seed=3)})
    Path("run/hparams.yaml").write_text(keys + "x: !!python/object/apply:os.mkdir [exploded]\n")
    (log,) = find_logs([Path("run")]).logs
    assert log.config == {"lr": 0.1, "args.seed": 3, "x": ["exploded"]}
    assert not Path("exploded").exists()


def test_a_damaged_log_is_named_and_the_others_are_ranked(compare):
    for name, lr, seed in GRID:
        (folder := Path(f"runs/{name}/lr={lr}/seed={seed}")).mkdir(parents=True)
        state = {"global_step": 4, "log_history": [{"step": 4, "eval_loss": final(name, lr, seed)}]}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    Path("runs/cosine/lr=0.001/seed=1/trainer_state.json").write_text("[]")
    assert_read_back(result := compare("runs", "--pattern", "{scheduler}/lr={lr}/seed={seed}"))
    assert [reason[:14] for reason in reasons(result)] == ["cannot be read"]
    assert "fits none" in compare("runs", "--pattern", "x{seed}", status=2).err


NEW_FORMAT = """
from runner.importers.run_log import RunLog

def is_log(path):
    return path.name == "score.txt"

def read(folder):
    if (path := folder / "score.txt").exists():
        return RunLog(folder, "mine", metrics={"val_loss": path.read_text()})
"""


def test_a_new_kind_of_log_needs_one_file_and_one_line(compare, monkeypatch, tmp_path):
    Path("mine.py").write_text(NEW_FORMAT)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, "mine"])
    for number, (name, lr, seed) in enumerate(GRID):
        (folder := Path(f"runs/{number}")).mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.dump({"sched": name, "lr": lr, "seed": seed}))
        (folder / "score.txt").write_text(str(final(name, lr, seed)))
    assert_read_back(compare("runs"))


def test_the_logs_inside_a_study_are_left_to_the_study():
    for folder in map(Path, ("all/study/0", "all/other")):
        folder.mkdir(parents=True)
        (folder / "metrics.csv").write_text("step,val_loss\n1,0.5\n")
    Path("all/study/study_plan.json").write_text("{}")
    assert [log.path for log in find_logs([Path("all")]).logs] == [Path("all/other")]


def scored_at(path):
    found = Found([Path(path).absolute()])
    add_external_runs(found, ImportOptions())
    return {run.scored_at for run in found.runs}


def write_csv_logs(text):
    for number, (name, lr, seed) in enumerate(GRID):
        (folder := Path(f"logs/{number}")).mkdir(parents=True)
        (folder / "hparams.yaml").write_text(yaml.dump({"sched": name, "lr": lr, "seed": seed}))
        (folder / "metrics.csv").write_text(text.format(final(name, lr, seed)))


@pytest.mark.parametrize(
    "text",
    [
        "epoch,step,val_loss\n0,1,9\nepoch,step,train_loss,val_loss\n1,2,5,{}\n",
        "epoch,step,train_loss,val_loss\n0,1,5,9\nval_loss,step,epoch\n{},2,1\n",
        "\ufeffstep,val_loss\r\n\r\n1,9\r\n2,{}\r\n",
        "Step;Val_Loss\n1;9\n2;{}\n",
        "step,val_loss\n1,9\n2,{}",
        "step,val_loss,lr\n1,9,1\n2,{},1\n3,0.0",
    ],
)
def test_a_csv_log_is_read_by_its_latest_header(compare, text):
    write_csv_logs(text)
    assert_read_back(compare("logs"))


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("metrics.csv", "", "stopped short, at 0 of the others' 1,500"),
        ("metrics.csv", "step,train_loss\n50,3\n", "stopped short, at 50 of the others' 1,500"),
        ("metrics.csv", "step;val_loss\n1.200;0,5\n", "at 1,200 of the others' 1,500"),
        ("hparams.yaml", "lr: 1\nseed: a: b\n", "hparams.yaml, line 2, is not valid YAML"),
    ],
)
def test_a_run_that_has_only_begun_or_is_unreadable_costs_its_rate_nothing(
    compare, name, text, reason
):
    write_csv_logs("step,val_loss\n1500,{}\n")
    Path(f"logs/{GRID.index(('cosine', 0.01, 0))}", name).write_text(text)
    best = (result := compare("logs")).entries["cosine"]
    assert (best["verdict"], best["lr"], best["n"]) == ("best", 0.01, 1)
    assert reason in "".join(reasons(result))


def test_a_run_that_diverged_before_its_first_score_costs_its_rate(compare):
    write_csv_logs("step,val_loss\n1500,{}\n")
    log = Path(f"logs/{GRID.index(('cosine', 0.01, 0))}/metrics.csv")
    log.write_text("step,train_loss\n50,nan\n")
    assert compare("logs").entries["cosine"]["lr"] == 0.001


def test_a_csv_log_whose_rows_outgrow_its_header_is_not_read(compare):
    write_csv_logs("step,val_loss\n1,9\n2,5,{}\n")
    assert "line 3 has 3 cells under 2 names" in compare("logs", status=2).err


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("50,5,,\n60,,{},\n100,5,,\n", (60, 100)),
        ("5,5,,\n9,,{},\n9,5,,\n10,,,0.1\n", None),
    ],
)
def test_a_score_from_before_the_last_training_step_is_marked(rows, expected):
    write_csv_logs("step,train_loss,val_loss,test_loss\n" + rows)
    assert scored_at("logs") == {expected}


@pytest.mark.parametrize(
    ("evaluations", "eval_steps", "saved_metrics", "expected"),
    [
        ([(50, 1.0)], 500, False, "not final"),
        ([(50, 1.0)], 50, False, "not final"),
        ([(50, 1.0)], 500, True, None),
        ([(50, 1.0), (100, 2.0)], 500, False, None),
        ([(60, 1.2)], 60, False, (60, 100)),
    ],
)
def test_a_checkpoint_that_was_saved_before_the_last_evaluation_is_not_ranked(
    compare, evaluations, eval_steps, saved_metrics, expected
):
    """The real Trainer's is in `test_transformers`."""
    for name, lr, seed in GRID:
        (folder := Path(f"runs/{name}{lr}{seed}/checkpoint-100")).mkdir(parents=True)
        rows = [{"step": step, "epoch": epoch, "eval_loss": 9} for step, epoch in evaluations]
        last = {"epoch": 2.0} if saved_metrics else rows[-1]
        last["eval_loss"] = final(name, lr, seed)
        state = {"global_step": 100, "max_steps": 100, "epoch": 2.0, "eval_steps": eval_steps}
        state |= {"log_history": rows, "trial_params": {"sched": name, "lr": lr, "seed": seed}}
        (folder / "trainer_state.json").write_text(json.dumps(state))
        if saved_metrics:
            (folder.parent / "eval_results.json").write_text(json.dumps(last))
    if expected == "not final":
        assert "not final" in compare("runs", status=2).err
        assert "not final" in compare(*Path("runs").glob("*/checkpoint-100"), status=2).err
    else:
        assert_read_back(compare("runs"))
        assert scored_at("runs") == {expected}


def test_the_verdict_says_which_step_its_scores_are_from(compare):
    write_csv_logs("step,train_loss,val_loss\n60,5,{}\n100,5,\n")
    assert "step 60 of 100" in " ".join(compare("logs").out.split())
    assert "step 60 of 100" in Path("out/report.html").read_text()
