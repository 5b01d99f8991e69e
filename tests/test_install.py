import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import PROJECT, at


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_works_in_an_empty_folder(tmp_path, source):
    if source == "git" and not (PROJECT / ".git").exists():
        pytest.skip("this is not a git checkout")
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--no-isolation", "-o", "dist", PROJECT]
        subprocess.run(build, check=True, capture_output=True)
    what = next(tmp_path.glob("dist/*.whl")) if source == "wheel" else f"git+{PROJECT.as_uri()}"
    venv.create("env", symlinks=True)
    python, (packages,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", packages, what]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    # Our dependencies, but not the .pth file that points at the checkout.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (empty := tmp_path / "empty").mkdir()

    def run(*words):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [python, *words], cwd=empty, env=clean, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert Path(run("-c", "import runner; print(runner.__file__)")).is_relative_to(packages)
    assert (packages / "runner/py.typed").exists()
    run("-m", "runner", "scheduler=one_cycle")
    (folder,) = (empty / "outputs").iterdir()
    (empty / "mine.py").write_text("def curve(p):\n    return 1 - p\n")
    assert "updates" in run(packages / "bin/runner", "preview", "scheduler._target_=mine.curve")
    assert at(folder).summary["metrics"]["test/acc"] >= 0.92
    run(
        "-m",
        "runner",
        "-m",
        "scheduler=one_cycle,cosine",
        "trainer.max_steps=9",
        "hydra.sweep.dir=s",
    )
    assert (empty / "s/report.html").exists()
