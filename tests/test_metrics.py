"""`metrics`, against scikit-learn on the whole split."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import special, stats
from sklearn import metrics as sk

from runner.base.metrics import Totals, direction
from runner.config.job import read_job
from runner.config.metrics import read_metrics
from runner.training.distributed.process_group import Processes
from runner.training.eval_metrics import EvalMetrics

from cooking import sample
from forked_command import run_ranks
from support import at, toy

OWN = "task._target_=cooking.probabilities"
TASKS = {"binary": "classification", "many": "classification", "labels": "multilabel"}


def expected(kind, logits, y):
    if kind == "numbers":
        pairs = list(zip(logits.T, y.T, strict=True))
        return {
            "r2": sk.r2_score(y, logits),
            "rmse": sk.root_mean_squared_error(y, logits),
            "pearson": np.mean([stats.pearsonr(*pair)[0] for pair in pairs]),
            "spearman": np.mean([stats.spearmanr(*pair)[0] for pair in pairs]),
        }
    chances = special.expit(logits) if kind == "labels" else special.softmax(logits, axis=1)
    guesses = logits > 0 if kind == "labels" else logits.argmax(axis=1)
    scores = chances[:, 1] if kind == "binary" else chances
    average = {"average": "binary" if kind == "binary" else "macro", "zero_division": 0}
    found = {
        "auroc": sk.roc_auc_score(y, scores, multi_class="ovr"),
        "average_precision": sk.average_precision_score(y, scores),
        "f1": sk.f1_score(y, guesses, **average),
        "precision": sk.precision_score(y, guesses, **average),
        "recall": sk.recall_score(y, guesses, **average),
    }
    if kind != "labels":
        found["balanced_acc"] = sk.balanced_accuracy_score(y, guesses)
        found["mcc"] = sk.matthews_corrcoef(y, guesses)
        found["perplexity"] = np.exp(sk.log_loss(y, chances))
    if kind == "many":
        found["top5"] = sk.top_k_accuracy_score(y, chances, k=5)
    return found


def held_out(kind, run=None):
    """Each split's logits under the run's weights, and its targets."""
    for split, size, seed in (("val", 83, 1), ("test", 71, 2)):
        x, y = (tensor.numpy() for tensor in sample(kind, size, seed))
        weight, bias = (value.numpy() for value in run.weights.values()) if run else (None, None)
        yield split, x @ weight.T + bias if run else None, y


def words(kind):
    _, _, y = next(held_out(kind))
    width = {"binary": 2, "many": 7, "labels": 3, "numbers": 2}[kind]
    names = expected(kind, np.random.default_rng(0).normal(size=(83, width)), y)
    return (
        *("data._target_=cooking.uneven", f"data.kind={kind}", "trainer.precision=fp64"),
        *(f"task={TASKS.get(kind, 'regression')}", f"metrics=[{','.join(names)}]"),
        *("trainer.max_steps=8", "optimizer.lr=0.3", "trainer.eval_every=100%"),
    )


def assert_scikit_learns(run, kind):
    for split, logits, y in held_out(kind, run):
        for name, value in expected(kind, logits, y).items():
            assert run.summary["metrics"][f"{split}/{name}"] == approx(value, abs=1e-6), name


@pytest.mark.parametrize("batch", [1, 16, 500])
@pytest.mark.parametrize("kind", ["binary", "many", "labels", "numbers"])
def test_each_metric_is_scikit_learns_at_any_batch_size(train, kind, batch):
    assert_scikit_learns(train(*words(kind), f"trainer.batch_size={batch}"), kind)


def test_a_stack_has_them_too_and_they_judge_a_sweep(sweep):
    more = ("scheduler=cosine,constant", "sweep.stack=true", "compare.metric=val/auroc")
    swept = sweep(*words("many"), *more)
    for run in swept.runs:
        assert run.summary["stack"]
        assert_scikit_learns(run, "many")
    scores = [run.summary["metrics"]["test/auroc"] for run in swept.runs]
    assert [entry["mean"] for entry in swept.entries.values()] == sorted(scores, reverse=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["binary", "many", "labels", "numbers"])
def test_two_processes_give_scikit_learns_too(kind):
    # With batches of 41, one rank's share of val is a batch longer.
    result = run_ranks(*toy(*words(kind), "trainer.batch_size=41", "hydra.run.dir=two"))
    assert result.status == 0, result.err
    assert_scikit_learns(at("two"), kind)


def test_a_users_task_may_offer_probabilities_and_a_metric_may_be_a_target(train):
    own = "{_target_:torchmetrics.FBetaScore,task:binary,beta:2.0,name:f2}"
    listed = f"metrics=[f1,auroc,torchmetrics.classification.BinaryCohenKappa,{own}]"
    run = train(*words("binary"), "task=custom", OWN, listed)
    functions = {"f1": sk.f1_score, "cohen_kappa": sk.cohen_kappa_score}
    for split, logits, y in held_out("binary", run):
        found = run.summary["metrics"]
        assert found[f"{split}/auroc"] == approx(sk.roc_auc_score(y, logits[:, 0]), abs=1e-6)
        for name, function in (functions | {"f2": partial(sk.fbeta_score, beta=2)}).items():
            assert found[f"{split}/{name}"] == approx(function(y, logits[:, 0] > 0), abs=1e-6)


def test_a_language_models_perplexity_counts_only_its_tokens(train):
    tokens = (
        "data._target_=parts.tokens",
        "model._target_=parts.token_model",
        "metrics=perplexity",
    )
    found = train(*tokens, "trainer.val_fraction=0.2", "trainer.max_steps=3").summary["metrics"]
    assert found["val/perplexity"] == approx(np.exp(found["val/loss"]), rel=1e-5)


def test_a_folder_keeps_its_metrics_and_a_branch_inherits_none(train):
    parent = train("data._target_=cooking.uneven", "metrics=[f1]")
    words = ("data._target_=cooking.uneven", "metrics=[auroc]")
    assert "metrics: [f1] -> [auroc]" in train(*words, folder=parent.folder, status=2).err
    branch = train(*words, "trainer.max_epochs=3", f"branch_from={parent.folder}")
    assert branch.summary["metrics"].keys() & {"val/f1", "val/auroc"} == {"val/auroc"}


def test_a_name_never_points_another_way_than_torchmetrics_does():
    from torchmetrics import classification, regression

    ours = {}
    for module in (classification, regression):
        for name, kind in inspect.getmembers(module, inspect.isclass):
            (spelt,) = read_metrics([f"{module.__name__}.{name}"])
            if kind.higher_is_better is not None and direction(spelt):
                ours[name] = (direction(spelt) == "max") == kind.higher_is_better
    assert len(ours) > 50
    assert [name for name, agrees in ours.items() if not agrees] == []


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (["metrics=[aurok]"], "Did you mean auroc?"),
        (["metrics=[sklearn.metrics.f1_score]"], "takes the truth first"),
        (["metrics=[r2]"], "not a metric of task=classification"),
        (["metrics=[torchmetrics.Nothing]"], "was not found"),
        (["metrics=[torchmetrics.classification.BinaryROC]"], "no single number"),
        (["metrics=[f1]", "task._target_=cooking.no_predictions"], "predictions=logits"),
        (["metrics=[f1]", "data._target_=parts.blobs"], "held-out"),
        (["metrics=[auroc]", "data._target_=parts.blobs", "data.val=1"], "one class only"),
        (["trainer.select=best", "trainer.monitor=val/auroc"], "Add it to metrics"),
        (["trainer.select=best", "trainer.monitor=val/acc", OWN], "use: val/loss"),
        (["trainer.early_stopping=2", "trainer.monitor=val/score"], "trainer.monitor_mode"),
        (["trainer.early_stopping=2", "data._target_=parts.blobs"], "no val split"),
    ],
)  # fmt: skip
def test_a_mistake_is_refused_before_training(train, monkeypatch, more, named):
    monkeypatch.setattr("runner.training.eager_engine.update", pytest.fail)
    run = train("data._target_=cooking.uneven", *more, status=2)
    assert named in run.err
    assert not run.folder.exists()


def measure(names, logits, targets, task="classification"):
    parts = {"model": "models.linear", "data": "data.mnist1d", "task": f"tasks.{task}"}
    parts |= {"optimizer": "optim.sgd", "scheduler": "schedules.constant"}
    config = {group: {"_target_": f"runner.{name}"} for group, name in parts.items()}
    config["optimizer"]["lr"] = 0.1
    metrics = EvalMetrics(read_job(config | {"metrics": names}))
    metrics.add(torch.tensor(logits), torch.tensor(targets))
    return list(metrics.compute(Totals(), Processes()).means("").values())


RANKING = ["auroc", "average_precision"]


@pytest.mark.parametrize("offset", [90.0, -800.0, 1e6])
def test_ranking_metrics_tell_apart_logits_whose_probabilities_round_alike(offset):
    scores, truth = [offset + n for n in range(10)], [0] * 5 + [1] * 5
    named = [*RANKING, {"_target_": "torchmetrics.classification.BinaryAUROC", "name": "own_auroc"}]
    assert measure(named, [[0, score] for score in scores], truth) == [1, 1, 1]
    labels = [[score, score] for score in scores], [[y, y] for y in truth]
    assert measure(RANKING, *labels, task="multilabel") == [1, 1]
    # Class 0 is always the most likely. Its example ranks first, as does that of class 1.
    logits = [[abs(offset) + n, 0, 0] for n in range(3)]
    assert measure(["auroc"], logits, [1, 2, 0]) == approx([(1 + 1 + 0.5) / 3])


def test_one_very_wrong_logit_gives_a_finite_perplexity():
    logits = [[0.0, 0.0]] * 99 + [[1000.0, 0.0]]
    assert measure(["perplexity"], logits, [1] * 100) == approx([np.exp(0.99 * np.log(2) + 10)])
