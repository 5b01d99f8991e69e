"""The examples in the docs do what the docs say."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from pytest import approx

from runner.config.same_experiment import flatten

from support import PROJECT

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.M | re.S)


def page(name):
    return (PROJECT / "docs" / f"{name}.md").read_text()


@pytest.mark.parametrize("name", ["schedules", "optimizers", "library", "own-parts", "resuming"])
@pytest.mark.slow
def test_every_example_runs(cli, monkeypatch, name):
    monkeypatch.syspath_prepend(Path.cwd())
    blocks = BLOCK.findall(page(name))
    assert blocks
    for language, file, text in blocks:
        if file:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(text)
        elif language == "python":
            torch.manual_seed(0)
            exec(text, {})
        elif "RUN_OR_SWEEP" not in text:
            for line in text.splitlines():
                short = [] if "preview" in line or "max_steps" in line else ["trainer.max_epochs=1"]
                result = cli(*shlex.split(line)[3:], *short, "logger=none")
                assert result.status == 0, result.err


@pytest.mark.slow
def test_the_tutorial_ends_as_it_says():
    """All but the installation, which test_install.py makes."""
    environment = {**os.environ, "PYTHONPATH": str(PROJECT)}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    studies = []
    for language, file, text in BLOCK.findall(page("tutorial")):
        if file:
            Path(file).write_text(text)
        elif language == "sh":
            done = subprocess.run(["bash", "-ec", text], env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr
            studies += [json.loads(path.read_text()) for path in Path().glob("first/study.json")]
    first, tighter = studies
    assert (first["decided"], first["recommended"]) == (True, "cosine")
    assert tighter["bound"] < first["bound"]
    assert tighter["points"][: first["runs"]] == first["points"]
    assert Path("first/report.html").exists()


def test_the_studys_function_example_runs():
    (code,) = (text for kind, _, text in BLOCK.findall(page("own-trainer")) if kind == "python")
    exec(code, {})
    assert len(list(Path().glob("outputs/*_study/report.html"))) == 1


def translations():
    for section in page("translating").split("\n## "):
        for theirs, ours in re.findall(r"^\| [^|]*?`(.*)` \| `(.*)` \|$", section, re.M):
            yield section.partition("\n")[0], theirs, ours


# For the tools that are not installed: the rates of steps 1, 21 and 61, from their formulas.
WORKED_OUT = {
    'get_scheduler("cosine': [0, 0.075, 0.025],
    'get_scheduler("piecewise': [0.1, 0.001, 0.001],
    "OneCycleLR": [0.01, 0.1, 0.05005],
    "CosineAnnealingLR": [0.1, 0.0904508, 0.0345492],
    "MultiStepLR": [0.1, 0.1, 0.01],
    "0.005:20": [0.005, 0.001, 1e-4],
    "0.0005": [0.0005] * 3,
}


@pytest.mark.parametrize(("tool", "theirs", "ours"), list(translations()))
def test_each_translation_gives_the_other_tools_rates(train, tool, theirs, ours):
    run = train(*shlex.split(ours), "trainer.max_steps=100", "optimizer.lr=0.1", "data.val=6")
    rates = run.column("lr")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    if theirs.startswith("ReduceLROnPlateau"):
        tool = "torch"
    if tool not in ("torch", "transformers"):
        (expected,) = (found for start, found in WORKED_OUT.items() if theirs.startswith(start))
        assert [rates[0], rates[20], rates[60]] == approx(expected, rel=1e-5)
        return
    module = torch.optim.lr_scheduler
    if tool == "transformers":
        import transformers.optimization as module
    scheduler = eval(theirs, {**vars(module), "optimizer": optimizer})
    for row in run.rows:
        assert row["lr"] == approx(optimizer.param_groups[0]["lr"], rel=1e-9, abs=1e-15)
        optimizer.step()
        if "Plateau" not in theirs:
            scheduler.step()
        elif "val/loss" in row:
            scheduler.step(row["val/loss"])


def test_every_key_is_documented():
    text = "".join(path.read_text() for path in PAGES)
    config = OmegaConf.to_container(OmegaConf.load(PROJECT / "conf/config.yaml"))
    keys = [key for key, _ in flatten(config) if not key.startswith(("hydra", "defaults"))]
    assert [key for key in keys if f"`{key.removeprefix('scheduler.')}" not in text] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]
