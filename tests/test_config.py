import codecs
from pathlib import Path

import pytest
import yaml

from runner.config.job import read_section
from runner.config.sections import CompareKeys, LoggerKeys, StudyKeys, SweepKeys, TrainerKeys
from runner.hydra_app.command_line import CommandLine
from runner.schedules.schedule import SharedKeys
from runner.schema.parts import read_part
from runner.study.space import free_space

from support import PROJECT, launch, toy

MISTAKES = [
    ("scheduler.warmpu=5", "scheduler.warmpu=5", "Did you mean scheduler.warmup?"),
    ("+scheduler.warmpu=5", "scheduler.warmpu=5", "Did you mean scheduler.warmup?"),
    ("+trainer.epochs=5", "trainer.epochs=5", "trainer.max_epochs"),
    ("lr=0.1", "lr=0.1", "Did you mean optimizer.lr?"),
    ("optimiser=sgd", "optimiser=sgd", "Did you mean optimizer?"),
    ("scheduler=cosin", "scheduler=cosin", "Did you mean scheduler=cosine?"),
    ("optimizer.lr=-1", "optimizer.lr=-1", "0 or more"),
    ("optimizer.lr=nan", "optimizer.lr=nan", "not finite"),
    ("optimizer.lr=1e-4x", "optimizer.lr=1e-4x", "not a number"),
    ("optimizer.betas=[0.9]", "optimizer.betas=[0.9]", "2 values"),
    ("lr_scale=inf", "lr_scale=inf", "not finite"),
    ("scheduler.warmup=1.0", "scheduler.warmup=1.0", "100%"),
    ("scheduler.warmup=150%", "scheduler.warmup=150%", "Shorten"),
    ("scheduler.warmup=50ep", "is 150 updates, but the run has 6", "trainer.max_epochs"),
    ("scheduler=wsd scheduler.warmup=4 scheduler.decay=4", "scheduler.decay=4", "Shorten"),
    ("scheduler.min_lr=5", "scheduler.min_lr=5", "above the peak"),
    ("scheduler=exponential scheduler.min_lr=0", "scheduler.min_lr=0", "1%"),
    ("scheduler=piecewise", "scheduler.spec is required", "scheduler.spec="),
    ("scheduler=piecewise scheduler.spec=0.1:5,0.2:3", "0.2:3", "rising bounds"),
    ("scheduler=plateau", "no val split", "trainer.val_fraction"),
    ("scheduler=plateau data.val=3 scheduler.monitor=val/err", "val/err", "val/acc"),
    ("scheduler._target_=parts.too_high", "gave 2.0", "from 0 to 1"),
    ("trainer.batch_size=0", "trainer.batch_size=0", "1 or more"),
    ("trainer.device=cuda:99", "trainer.device=cuda:99", "trainer.device=cpu"),
    ("trainer.precision=fp8", "trainer.precision=fp8", "bf16"),
    ("trainer.val_fraction=0.99", "leaves none", "Lower it"),
    ("seed=0,1", "seed=0,1", "Add -m"),
    ("seed=${nowhere}", "seed", "nowhere"),
    ("seed=[1", "seed=[1", "key=value"),
    ("xyzzy", "xyzzy", "--help"),
    ("model._target_=nowhere.Net", "module nowhere", "nowhere.py"),
    ("model._target_=parts.nett", "parts.nett", "Did you mean net?"),
    ("model._target_=parts.net model.dropuot=0", "model.dropuot=0", "model.dropout?"),
    ("model._target_=parts.triangle", "returned a function", "Module"),
    ("data._target_=parts.table", "needs a value for train", "data.train="),
    ("data._target_=parts.anything", "not a mapping", "'train'"),
    (
        "data._target_=parts.tokens model._target_=parts.flat_tokens",
        "task=classification got logits",
        "one integer target",
    ),
    ("data._target_=parts.tokens", "targets of shape (6,)", "model=gpt"),
    ("model=gpt", "inputs of shape (5,)", "data=text"),
    ("model=resnet", "(channels, height, width)", "shape (5,)"),
    ("scheduler=adafactor", "optimizer=torch_adamw", "optimizer=adafactor"),
    ("optimizer=adafactor optimizer.relative_step=true", "one_cycle", "scheduler=adafactor"),
    ("optimizer=adafactor scheduler=adafactor scheduler.warmup=2", "not supported", "Remove"),
    ("optimizer=schedule_free scheduler.cycle_momentum=true", "no momentum", "Remove"),
    ("scheduler=torch scheduler.name=StepLr", "StepLr", "StepLR?"),
    ("scheduler=torch scheduler.name=StepLR", "step_size", "scheduler.args"),
    ("scheduler=torch scheduler.name=StepLR scheduler.args.gama=1", "gama", "args.gamma?"),
    ("scheduler=torch scheduler.name=MultiStepLR scheduler.args.milestones=[30%]", "30%", "plain"),
    ("scheduler=torch scheduler.name=OneCycleLR scheduler.args.total_steps=3", "run of 6", "args"),
    ("scheduler._target_=torch.optim.lr_scheduler.ConstantLR", "takes an opt", "scheduler=torch"),
    ("optimizer._target_=torch.optim.LBFGS", "several times", "no closure"),
    ("model._target_=parts.lazy optimizer=muon", "lazy", "their sizes"),
    ("model._target_=parts.lazy +param_groups=no_decay", "max_ndim", "their sizes"),
    ("model._target_=parts.net model.num_classes=2", "out of bounds", "one output for each"),
    ("model._target_=torch.nn.GRU model._args_=[5,3]", "returned a tuple", "task._target_"),
    ("data._target_=parts.ragged", "cannot be stacked", "collate_fn"),
    ("data._target_=parts.two_arrays", "two arrays", "TensorDataset"),
    ("task._target_=parts.plain_loss", "must be a tensor", "BatchResult"),
    ("callbacks.a._target_=parts.TakesTooLittle", "on_after_optimize", "ctx, returned"),
    ("scheduler=sequence scheduler.phases=[{name:cosin}]", "phases.0.name=cosin", "cosine?"),
    ("scheduler=sequence scheduler.phases=[{name:wsd,length:9}]", "from update 1 to 9", "length"),
    ("scheduler=sequence scheduler.phases=[{name:wsd,decai:1}]", "phases.0.decai", "decay?"),
    (
        "scheduler=sequence scheduler.phases=[{name:constant,length:3},{name:linear}]",
        "phases.1 would drop the rate",
        "warmup:0",
    ),
    (
        "scheduler=torch scheduler.name=ReduceLROnPlateau data.val=3 scheduler.monitor=val/score",
        "val/score does not say which way",
        "scheduler.args.mode=max",
    ),
    ("param_groups.a.match=[tail.*]", "matches no parameter", "head.weight, head.bias"),
    ("param_groups.a.match=[*] param_groups.b.match=[*.bias]", "both match head.bias", "narrow"),
    ("optimizer=prodigy param_groups.a={match:[*.bias],lr:10%}", "prodigy", "a.optimizer="),
    ("callbacks.a._target_=parts.Misspelt", "on_after_epochs", "on_after_epoch?"),
    ("callbacks.a._target_=parts.Logs callbacks.a.name=train/loss", "train/loss", "another name"),
    ("callbacks.a._target_=parts.KeepsAnObject", "PosixPath", "state_dict"),
]


@pytest.mark.parametrize(("words", "problem", "fix"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_mistake_gets_a_few_lines_and_leaves_nothing(cli, words, problem, fix):
    result = cli(*toy(*words.split()))
    assert result.status == 2
    assert problem in result.err
    assert fix in result.err
    assert "Traceback" not in result.err
    assert len(result.err.splitlines()) <= 4
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "optimizer.lr=-1",
        "trainer.max_steps=5 scheduler.warmup=6",
        "-m scheduler=cosine,wsd scheduler.decai=5,6",
    ],
)
def test_a_mistake_in_our_keys_is_reported_before_torch_is_imported(words):
    result = launch(*words.split(), python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == 2
    assert "hydra" in imported
    assert "torch" not in imported


def test_an_exception_in_a_users_code_keeps_its_traceback(train):
    run = train("model._target_=parts.net", "model.fail=true", status=1)
    assert "parts.py" in run.err
    assert "ZeroDivisionError: the user's own mistake" in run.err
    assert run.summary["status"] == "failed"
    assert "ZeroDivisionError" in run.summary["error"]


def test_a_failed_import_inside_a_users_module_is_theirs(train, tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import not_installed\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert 'broken.py", line 1' in train("model._target_=broken.Net", status=1).err


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("scheduler=multistep scheduler.milestones=[2,99]", "holds 99"),
        ("scheduler=piecewise scheduler.spec=0.1:99", "cut to update 6"),
        ("scheduler=piecewise scheduler.spec=0.1 optimizer.lr=1", "optimizer.lr=1 has no effect"),
        ("scheduler=constant scheduler.start_lr=1%", "there is no warmup"),
        ("trainer.max_steps=3 trainer.max_epochs=7", "trainer.max_steps replaces it"),
        ("scheduler=plateau data.val=3", "can never cut"),
        ("trainer.keep_checkpoints=[99]", "holds 99"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(train, words, warning):
    assert warning in train(*words.split()).err


def test_an_ordinary_run_has_no_warning(train):
    assert train().err == ""


def shown(cli, *words):
    result = cli("--cfg", "job", *words)
    assert result.status == 0, result.err
    return yaml.safe_load(result.out)


@pytest.mark.parametrize("optimizer", ["torch_adamw", "reference_adamw"])
def test_the_toys_settings_do_not_follow_people_to_their_own_data(cli, optimizer):
    def settings(*words):
        config = shown(cli, f"optimizer={optimizer}", *words)
        trainer = config["trainer"]
        return trainer["max_epochs"], trainer["batch_size"], config["optimizer"]["lr"]

    assert settings() == (40, 100, 0.03)
    assert settings("data._target_=parts.blobs") == (10, 32, 0.001)


def test_the_files_and_the_code_agree_on_defaults(cli):
    config = shown(cli, "data=custom")
    schemas = {"trainer": TrainerKeys, "logger": LoggerKeys, "sweep": SweepKeys}
    for name, schema in {**schemas, "compare": CompareKeys, "study": StudyKeys}.items():
        assert read_section(schema, config, name) == schema()
        assert config[name].keys() == vars(schema()).keys()
    for group in ("model", "optimizer", "scheduler"):
        for path in (PROJECT / "conf" / group).glob("*.yaml"):
            values = yaml.safe_load(path.read_text())
            values.pop("defaults", None)
            if isinstance(values.get("lr"), str):
                values["lr"] = values["lr"].rstrip("}").rpartition(",")[2]
            if values and "???" not in values.values():
                shared = vars(SharedKeys())
                bare = read_part(group, {"_target_": values["_target_"]}, shared)
                assert read_part(group, values, shared) == bare, path


def test_nested_targets_are_built(train):
    layers = "[{_target_:torch.nn.Linear,in_features:5,out_features:3},{_target_:torch.nn.Tanh}]"
    run = train("model._target_=torch.nn.Sequential", f"model._args_={layers}")
    assert run.weights.keys() == {"0.weight", "0.bias"}


PRESET = "# @package _global_\n# Größe\nseed: 7\n"


def preset(content, name="mine.yaml"):
    path = Path("configs/experiment", name)
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    return "-cd", "configs", "+experiment=mine"


@pytest.mark.parametrize(
    "saved",
    [
        (codecs.BOM_UTF8 + PRESET.encode(),),
        (PRESET.encode("utf-16"),),
        (PRESET.encode("cp1252"),),
        (PRESET.replace("\n", "\r\n").encode(),),
        (f"---\n{PRESET}".encode(),),
        (PRESET.encode(), "mine.yml"),
    ],
)
def test_yaml_works_as_people_save_it(cli, saved):
    assert shown(cli, *preset(*saved))["seed"] == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer:\n\tmax_epochs: 3", "line 3"),
        ("seed:\xa01\nlr_scale: 2", "no-break spaces"),
        ("seed: [1", "not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- 1", "holds a list"),
        ("scheduler:\n  warmpu: 5", "Did you mean scheduler.warmup?"),
        ("defaults:\n  - override /scheduler: piecewise\nscheduler:\n  spec: 1:30", '"1:30"'),
    ],
)
def test_bad_yaml_gets_a_few_lines(cli, text, message):
    result = cli(*preset(f"# @package _global_\n{text}\n".encode()))
    assert result.status == 2
    assert message in result.err
    assert len(result.err.splitlines()) <= 4


@pytest.mark.parametrize(("folder", "flags"), [("configs", ["-cd", "configs"]), ("conf", [])])
def test_a_users_option_wins_over_ours_but_their_config_yaml_does_not(cli, folder, flags):
    Path(folder, "scheduler").mkdir(parents=True)
    Path(folder, "config.yaml").write_text("another_project: true\n")
    Path(folder, "scheduler/one_cycle.yaml").write_text("_target_: parts.triangle\ntop: 0.2\n")
    assert shown(cli, *flags)["scheduler"]["top"] == 0.2


@pytest.mark.parametrize("name", ["größe 1", "~tilde", "a=b"])
def test_text_needs_no_inner_quotes(cli, name):
    assert shown(cli, f"logger.name={name}")["logger"]["name"] == name


@pytest.mark.parametrize("name", ["0.02_0_1", "1_000", "1e3", "0.10", "True", "null", "None"])
def test_a_folder_is_the_text_as_typed(name):
    for key in ("hydra.run.dir", "hydra.sweep.dir"):
        assert CommandLine([f"{key}={name}"]).folder(key) == Path.cwd() / name
    assert free_space([f"hydra.sweep.dir={name}"]).folder == Path.cwd() / name


def test_a_preset_needs_no_package_line(cli):
    assert shown(cli, *preset(b"seed: 7\n"))["seed"] == 7


def test_a_comment_above_the_package_line_does_not_disable_it(cli):
    # Not a preset, which would set the whole config's keys even without that line.
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/mine.yaml").write_text(f"# My data\n\n{PRESET}data:\n  _target_: parts.blobs\n")
    assert shown(cli, "data=mine")["seed"] == 7


def test_numbers_and_durations_may_be_spelled_loosely(train):
    clean = train("optimizer.lr=0.001", "scheduler.warmup=10%", "scheduler.length=2ep")
    text = (
        'optimizer:\n  lr: "1e-3"\nscheduler:\n  warmup: 10 %\n  length: 2 epochs\nlr_scale: 1e0\n'
    )
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/loose.yaml").write_text(f"# @package _global_\n{text}")
    assert train("+experiment=loose").record == clean.record


@pytest.mark.parametrize("name", sorted(p.stem for p in (PROJECT / "conf/experiment").iterdir()))
def test_every_preset_can_be_previewed(cli, name):
    Path("a.txt").write_text("some words " * 999)
    Path("a.csv").write_text("x,y\n" + "1,0\n2,1\n3,1\n3,0\n" * 9)
    # Small stand-ins for the data that some of them need.
    data = dict.fromkeys(("gpt_bytes", "gpt_stream"), ("data.path=a.txt",))
    data |= dict.fromkeys(("fashion_mnist", "averaged_images"), ("data=mnist1d",))
    data |= {"finetune": ("data=mnist1d", "model=mlp", "task=classification")}
    data = (data | {"imbalanced_table": ("data.path=a.csv", "data.target=y")}).get(name, ())
    assert "This would take" in cli("preview", f"+experiment={name}", *data, "seed=0").out
