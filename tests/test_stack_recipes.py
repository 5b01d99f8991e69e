"""Stacks with parameter groups, averaged weights, Muon, and runs of different lengths."""

import json
import shutil

import pytest
import torch
from torch.optim._muon import _zeropower_via_newtonschulz

from runner.analysis.observations import Trial
from runner.stacking.optimizer import StackedOptimizer
from runner.stacking.update_rules import orthogonalized
from runner.store.history import History
from runner.study.backends.builtin_entries import Entries
from runner.sweep.packing import Packer

from support import at, largest_gap, slow, toy
from test_devices import CUDA
from test_stack_replay import forms
from test_sweep_packing import HARD, STACK, assert_stacked_runs_equal_lone_ones

# Adam would blow up the rounding in the gradient of a bias that batch norm cancels.
ADAM = " ".join([*HARD, "model.norm=false"])
NORMED = " ".join([*HARD, "optimizer=sgd"])
HEAD = "param_groups.head"
RECIPES = {
    "layer_decay": f"{ADAM} +param_groups=layer_decay param_groups.layer_decay.factor=0.5,0.8 "
    "optimizer.weight_decay=0.3 trainer.ema=0.9 trainer.clip_grad_norm=0.5",
    "own_optimizer": f"{ADAM} {HEAD}.match=[3.*] {HEAD}.optimizer.name=sgd {HEAD}.optimizer.lr=0.1 "
    f"{HEAD}.scheduler.name=cosine,linear {HEAD}.weight_decay=0.2 scheduler.cycle_momentum=true",
    "averaged_batch_norm": f"{NORMED} trainer.ema=0.5,0.9 trainer.select=best "
    "trainer.test_fraction=0.2",
    "muon": "model._target_=stacking_parts.Pictures data._target_=stacking_parts.images "
    "optimizer=muon optimizer.weight_decay=0.1,0.5 +param_groups=no_decay",
    "no_decay": f"{ADAM} +param_groups=no_decay optimizer.weight_decay=0.1,0.5 "
    "optimizer.amsgrad=true",
    "own_rate": f"{ADAM} optimizer=reference_adamw {HEAD}.match=[0.weight] {HEAD}.lr=10%,0 "
    f"{HEAD}.weight_decay=0,0.4",
    "plain_average": f"{NORMED} trainer.ema=0.9 trainer.ema_bias_correction=true,false "
    "trainer.recompute_batch_norm=false",
    "muon_original": f"{ADAM} optimizer=muon optimizer.nesterov=false optimizer.momentum=0.5,0.9 "
    "optimizer.adjust_lr_fn=original +param_groups=layer_decay",
    "muon_on_empty_updates": "model._target_=parts.token_model data._target_=parts.tokens "
    "data.size=20 trainer.batch_size=1 optimizer=muon trainer.ema=0.8 seed=0,1",
}
QUICK = ["layer_decay", "own_optimizer", "averaged_batch_norm", "muon"]
EVERY_RECIPE = [*QUICK, *slow(*(name for name in RECIPES if name not in QUICK))]


@pytest.fixture
def exact_muon(monkeypatch):
    """In bfloat16, a CPU may round a batched product otherwise than a single one."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@pytest.fixture
def widths(monkeypatch):
    """The rows of each update of a stack, with those of the probe's trials left out."""
    found, table = [], StackedOptimizer.table

    def spy(self, rates):
        if any(own and own[""].lr for own in rates):
            found.append(len(rates))
        return table(self, rates)

    monkeypatch.setattr(StackedOptimizer, "table", spy)
    return found


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("recipe", EVERY_RECIPE)
def test_a_stacked_recipe_equals_its_run_alone(sweep, exact_muon, recipe, device):
    words = (*RECIPES[recipe].split(), "optimizer.lr=0.02", f"trainer.device={device}")
    result = assert_stacked_runs_equal_lone_ones(sweep, *words, "trainer.max_steps=20")
    assert largest_gap(result.run(0).weights, result.run(1).weights) > 1e-4


@pytest.mark.parametrize("recipe", ["layer_decay", *slow(*list(RECIPES)[1:])])
def test_a_stacked_recipe_goes_on_in_its_stack_or_alone(sweep, cli, interrupt, exact_muon, recipe):
    words = (*RECIPES[recipe].split(), "trainer.precision=fp64", "trainer.max_steps=7", STACK)
    whole = sweep(*words)
    interrupt(3)
    stopped = sweep(*words, status=130)
    shutil.copytree(stopped.folder, "alone")
    assert cli("resume", stopped.folder).status == 0
    assert [run.record for run in stopped.runs] == [run.record for run in whole.runs]
    assert "after step 3" in cli("resume", "alone/1").out
    assert at("alone/1").summary["stack"] is None
    assert largest_gap(at("alone/1").weights, whole.run(1).weights) < 1e-12


@pytest.mark.parametrize("recipe", slow("layer_decay", "own_optimizer", "muon"))
def test_a_stack_branches_from_a_lone_run(sweep, train, exact_muon, recipe):
    words = [word.partition(",")[0] for word in RECIPES[recipe].split()]
    words = [word.replace("cosine", "constant") for word in words if "cycle_momentum" not in word]
    words.append("scheduler=constant")
    parent = train(*words, "trainer.precision=fp64", "trainer.max_steps=5")
    words += [f"branch_from={parent.folder}", "trainer.max_steps=8,11"]
    assert_stacked_runs_equal_lone_ones(sweep, *words)


@pytest.mark.parametrize("shape", [(5, 12), (12, 5)])
def test_each_matrix_is_orthogonalized_as_by_torchs_muon(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-3, 1, 1e3])[:, None, None]
    theirs = [_zeropower_via_newtonschulz(m, (3.4445, -4.775, 2.0315), 5, 1e-7) for m in matrices]
    torch.testing.assert_close(orthogonalized(matrices, 5), torch.stack(theirs), rtol=0, atol=0.03)


def test_runs_whose_states_differ_in_form_get_a_stack_each(sweep):
    result = sweep("trainer.ema=null,0.9", "lr_scale=1,2", STACK)
    assert "4 runs train in 2 stacks" in result.out


def test_a_group_whose_optimizer_has_no_stacked_form_trains_alone(sweep):
    result = sweep(f"{HEAD}.match=[*bias]", f"{HEAD}.optimizer=prodigy", "seed=0,1", STACK)
    assert f"Not stacked: {HEAD}.optimizer=prodigy has no stacked form" in result.out


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("keys", ["", *slow("model.dropout=0", "model.batch_first=false")])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_a_padding_mask_equals_its_run_alone(sweep, keys, device):
    if device == "cuda" and not torch.version.cuda:
        pytest.skip("a CPU that imitates a GPU has no nested tensors")
    words = ("model._target_=stacking_parts.Encodes", "data._target_=stacking_parts.padded_tokens")
    words += ("seed=0,1", "optimizer=sgd", "trainer.max_steps=8", "trainer.eval_every=1")
    words += (f"trainer.device={device}",)
    assert forms(assert_stacked_runs_equal_lone_ones(sweep, *words, *keys.split())) == ["recorded"]


LENGTHS = ("trainer.max_steps=4,11,7", "scheduler=constant", "trainer.test_fraction=0.2")


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_run_leaves_its_stack_at_its_end_and_equals_its_run_alone(sweep, widths, device):
    words = (*NORMED.split(), *LENGTHS, "trainer.ema=0.8", "+param_groups=no_decay")
    assert_stacked_runs_equal_lone_ones(
        sweep, *words, "seed=${trainer.max_steps}", f"trainer.device={device}"
    )
    assert widths == [3] * 4 + [2] * 3 + [1] * 4


@pytest.mark.parametrize("metrics", ["[]", "[f1]"])
def test_an_evaluation_of_one_run_leaves_the_others_untouched(sweep, metrics):
    """With metrics, each run is also evaluated before its first update."""
    words = ("model._target_=stacking_parts.CountsEvaluations", "data.val=4", "data.test=4")
    assert_stacked_runs_equal_lone_ones(sweep, *words, *LENGTHS[:2], f"metrics={metrics}")


@pytest.mark.slow
def test_a_compiled_stack_shrinks_once_half_of_it_has_left(sweep, widths, monkeypatch):
    compiled = []
    monkeypatch.setattr("runner.stacking.replay._compile", compiled.append)
    monkeypatch.setattr("runner.stacking.replay._compiled", {})
    assert_stacked_runs_equal_lone_ones(sweep, *LENGTHS[:2], "sweep.compile=true")
    assert widths == [3] * 7 + [1] * 4
    assert len(compiled) == 1


DIVERGING = (*NORMED.split(), "scheduler=constant", "optimizer.lr=0.1,1e38", STACK)
DIVERGING += ("trainer.eval_every=5", "trainer.max_steps=8,12")


def test_a_diverged_run_leaves_at_its_next_evaluation(sweep, widths):
    assert {run.summary["steps"] for run in sweep(*DIVERGING).runs[2:]} <= {2, 3, 4}
    assert widths == [4] * 5 + [2] * 3 + [1] * 4


@pytest.mark.parametrize("step", [10, *slow(2, 4, 5, 6, 8, 9)])
def test_a_stack_that_shrinks_resumes_exactly_after_a_kill(sweep, cli, widths, monkeypatch, step):
    append = History.append

    def copy(self, row):
        if row["step"] == step and not at("killed").folder.exists():
            shutil.copytree("whole", "killed")
        append(self, row)

    with monkeypatch.context() as patch:
        patch.setattr("runner.stacking.engine._MAX_BLOCK_SIZE", 1)
        patch.setattr(History, "append", copy)
        whole = sweep(*DIVERGING, "trainer.checkpoint_every=1", folder="whole")
    first = list(widths)
    assert cli("resume", "killed").status == 0
    assert widths[len(first) :] == first[step - 1 :]
    assert [run.record for run in at("killed").runs[:2]] == [run.record for run in whole.runs[:2]]


def test_a_model_that_is_not_recorded_is_stacked_length_by_length(sweep):
    words = ("model._target_=parts.mostly_frozen", "trainer.max_steps=2,3", "lr_scale=1,2")
    result = sweep(*words, STACK)
    assert forms(result) == ["called", "called"]
    assert "Not stacked across lengths: " in result.out


def test_a_studys_short_and_full_runs_share_a_stack():
    words = ("data.val=4", "scheduler=cosine,wsd", "scheduler.warmup=8", "trainer.max_steps=80")
    entries = Entries(toy(*words, "trainer.eval_every=20", "+param_groups=no_decay", STACK))
    trials = [Trial(0, 0.1, 0, 0.25), Trial(1, 0.2, 1, 1), Trial(1, 0.3, 0, 0.5)]
    jobs = dict(enumerate(map(entries.job, trials)))
    (unit,) = Packer(jobs, entries.sweep.services).plan(jobs, spread=False).units
    assert unit.stacked and [jobs[number].updates for number in unit.runs] == [80, 40, 20]


def test_two_workers_get_about_as_many_updates_each(sweep, monkeypatch):
    monkeypatch.setattr("runner.sweep.driver.Sweep._train_with_progress", lambda _: None)
    words = ("trainer.max_steps=10,40", "seed=0,1,2", "sweep.workers=2", STACK)
    manifest = json.loads((sweep(*words, status=1).folder / "sweep.json").read_text())
    lengths = [[manifest["runs"][n]["updates"] for n in unit["runs"]] for unit in manifest["units"]]
    assert lengths == [[40, 40], [40, 10, 10, 10]]
