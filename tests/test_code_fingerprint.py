"""Which files stand for the user's code."""

from pathlib import Path

import pytest

from runner.base.code_fingerprint import changed_files, fingerprint_command, fingerprint_modules

PROJECT = {
    "train.py": "import json, torch, runner\nfrom nets import vit\ndef f():\n    import late",
    "late.py": "import train",
    "nets/__init__.py": "",
    "nets/__main__.py": "from . import vit",
    "nets/vit.py": "from .blocks import Block",
    "nets/blocks.py": "this is not Python",
    "nets/unused.py": "",
    "scripts/go.py": "import sibling, late",
    "scripts/sibling.py": "",
    "go.sh": 'exec python train.py "$@"',
    "my keys.yaml": "width: 3",
}
NETS = {"nets/__init__.py", "nets/vit.py", "nets/blocks.py"}
TRAIN = {"train.py", "late.py", *NETS}


@pytest.fixture(autouse=True)
def project(empty_working_folder):
    for name, text in PROJECT.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("words", "files"),
    [
        (["python", "train.py", "--lr", "0.1", "x" * 5000], TRAIN),
        (["python", "-m", "nets"], {*NETS, "nets/__main__.py"}),
        (["python", "scripts/go.py"], {*TRAIN, "scripts/go.py", "scripts/sibling.py"}),
        (["bash", "go.sh", "my keys.yaml"], {*TRAIN, "go.sh", "my keys.yaml"}),
        (["bash", "-c", "cd . && python train.py --lr 1"], TRAIN),
        (["python", "-c", "import train; train.f()"], TRAIN),
        (["other", "--config=nets/unused.py"], {"nets/unused.py"}),
    ],
)
def test_a_command_stands_for_the_files_that_it_names_and_what_they_import(words, files):
    assert fingerprint_command(words).keys() == files


def test_an_edit_is_noticed_only_in_a_file_that_is_imported():
    targets = ["nets.vit.ViT", "torch.nn.Linear", "runner.models.mlp"]
    earlier = fingerprint_modules(targets)
    assert earlier.keys() == NETS
    for name in ("nets/unused.py", "nets/blocks.py"):
        Path(name).write_text("WIDTH = 2")
    assert changed_files(earlier, fingerprint_modules(targets)) == ["nets/blocks.py"]
