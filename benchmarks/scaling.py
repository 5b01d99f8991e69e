"""How time and memory grow with the runs, the steps and the data."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from benchmarks.measure import Measured, measure, table

_SWEEP = "-m model=mlp scheduler=one_cycle,cosine,wsd,constant optimizer.lr=0.003,0.01,0.03"
# For up to 240 runs of that sweep, on two cores.
_CAP_MB = 1000


def _runner(words: str, folder: Path) -> Measured:
    return measure("runner", words.split(), folder, memory=True)


def _growth(title: str, sizes: dict[str, Measured]) -> None:
    first = next(iter(sizes.values()))
    rows = [
        [
            size,
            f"{done.seconds:.0f} ({done.seconds / first.seconds:.1f}×)",
            f"{done.megabytes:,.0f} ({done.megabytes / first.megabytes:.2f}×)",
        ]
        for size, done in sizes.items()
    ]
    table([title, "seconds", "MB"], rows)


def runs(folder: Path) -> None:
    sweeps = {
        f"{12 * seeds}": _runner(f"{_SWEEP} seed=range({seeds}) hydra.sweep.dir=s{seeds}", folder)
        for seeds in (2, 20)
    }
    _growth("runs in a sweep", sweeps)
    within = all(done.megabytes < _CAP_MB for done in sweeps.values())
    print(f"Memory is {'under' if within else 'OVER'} the cap of {_CAP_MB:,} MB.\n")


def steps(folder: Path) -> None:
    words = "model=mlp trainer.max_steps="
    _growth("steps in a run", {f"{n:,}": _runner(f"{words}{n}", folder) for n in (10**4, 10**5)})


def compare_many(folder: Path) -> None:
    """Real runs, copied under new seeds."""
    _runner(f"{_SWEEP} lr_scale=1,2 logger=none hydra.sweep.dir=real", folder)
    for number in range(1000):
        seed, source = number // 24, folder / "real" / str(number % 24)
        (copy := folder / "many" / str(number)).mkdir(parents=True)
        shutil.copy(source / "metrics.jsonl", copy)
        for name, dump in (("summary.json", json.dumps), ("config.yaml", yaml.safe_dump)):
            load = json.loads if name.endswith("json") else yaml.safe_load
            (copy / name).write_text(dump(load((source / name).read_text()) | {"seed": seed}))
    done = _runner("compare many --out out", folder)
    compared = json.loads((folder / "out/comparison.json").read_text())
    assert not compared["excluded"], compared["excluded"][0]
    size = (folder / "out/report.html").stat().st_size / 1e6
    row = ["1,000 runs of 1,440 steps", f"{done.seconds:.0f}", f"{done.megabytes:.0f}"]
    table(["compare", "seconds", "MB", "report, MB"], [[*row, f"{size:.2f}"]])


def _npy(root: Path, times: int) -> str:
    generator, rows = np.random.default_rng(0), 10_000 * times
    np.save(root / "x.npy", generator.random((rows, 1250), np.float32))
    np.save(root / "y.npy", np.arange(rows) % 10)
    return f"data=arrays data.path={root} model=linear"


def _text(root: Path, times: int) -> str:
    letters = np.random.default_rng(0).integers(97, 123, 50_000_000 * times, np.uint8)
    letters.tofile(root / "text.txt")
    small = "model=gpt model.width=8 model.layers=1 data.context=256 trainer.batch_size=4"
    return f"data=text data.path={root} {small}"


def _images(root: Path, times: int) -> str:
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(first := root.with_suffix(".png"))
    for number in range(4000 * times):
        (root / str(number % 10)).mkdir(exist_ok=True)
        shutil.copy(first, root / str(number % 10) / f"{number}.png")
    return f"data=image_folder data.path={root} data.size=64 model=linear"


def data(folder: Path) -> None:
    makers: dict[str, Callable[[Path, int], str]] = {".npy": _npy, "text": _text, "images": _images}
    short = "trainer.max_steps=300 trainer.max_eval_batches=2 trainer.test_fraction=0 logger=none"
    for kind, make in makers.items():
        sizes = {}
        for times in (1, 10):
            with tempfile.TemporaryDirectory(dir=folder) as name:
                words = make(Path(name), times)
                size = sum(path.stat().st_size for path in Path(name).rglob("*.*")) / 1e6
                sizes[f"{size:.0f} MB"] = _runner(f"{words} {short}", folder)
        _growth(kind, sizes)


def stream(folder: Path) -> None:
    """Each run reads its stream once, to the end."""
    small = "model=gpt model.width=8 model.layers=1 model.heads=1 data.context=16 logger=none"
    sizes = {}
    for millions in (2, 20):
        letters = np.random.default_rng(0).integers(97, 123, millions * 10**6, np.uint8)
        letters.tofile(folder / "text.txt")
        length = f"trainer.batch_size=512 trainer.max_steps={millions * 16 / 17:.3f}Mtok"
        sizes[f"{millions} MB"] = _runner(
            f"data=text_stream data.path=text.txt {small} {length}", folder
        )
    _growth("a stream", sizes)


CASES = {"runs": runs, "steps": steps, "compare": compare_many, "data": data, "stream": stream}
