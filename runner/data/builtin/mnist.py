"""MNIST and Fashion-MNIST: finding, downloading and reading their IDX files."""

import gzip
import math
import struct
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.base import console
from runner.base.errors import ConfigError
from runner.data.array_datasets import array_dataset
from runner.data.files import cache_folder, existing_path, require_memory, visible_children

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_CHUNK = 2**20


@dataclass(frozen=True)
class Source:
    name: str
    url: str
    # Of the four gzipped files, as published.
    md5s: tuple[str, ...]
    installed: Path | None = None


MNIST = Source(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
)
FASHION_MNIST = Source(
    "fashion_mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    # Debian's dataset-fashion-mnist.
    Path("/usr/share/datasets/fashion-mnist"),
)


def load(source: Source, path: str | None, url: str | None) -> dict[str, Any]:
    found = _search(existing_path(path)) if path else _find_or_download(source, url or source.url)
    if missing := [name for name in FILES if name not in found]:
        raise ConfigError(
            f"data.path={path} lacks {', '.join(missing)}.",
            "Name the folder that holds the four IDX files, gzipped or not.",
        )
    files = [found[name] for name in FILES]
    splits = {}
    for split, (image_file, label_file) in (("train", files[:2]), ("test", files[2:])):
        images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
        if len(images) != len(labels):
            raise ConfigError(
                f"{image_file} holds {len(images):,} images, "
                f"but {label_file} {len(labels):,} labels.",
                "Use the files of one data set.",
            )
        splits[split] = array_dataset(images[:, None], labels, "pixels")
    return splits


def _search(folder: Path) -> dict[str, Path]:
    """Its files by their names in FILES. Unzipping changes those, and torchvision adds raw/."""
    found: dict[str, Path] = {}
    for place in filter(Path.is_dir, (folder, folder / "raw")):
        for path in filter(Path.is_file, visible_children(place)):
            found.setdefault(path.name.lower().removesuffix(".gz").replace(".", "-"), path)
    return found


def _find_or_download(source: Source, url: str) -> dict[str, Path]:
    cache = cache_folder() / source.name
    for folder in filter(None, (cache, source.installed)):
        if (found := _search(folder)).keys() >= set(FILES):
            return found
    files = _search(cache)
    for name, md5 in zip(FILES, source.md5s, strict=True):
        address = f"{url.rstrip('/')}/{name}.gz"
        try:
            files[name] = files.get(name) or _download(address, cache / f"{name}.gz", md5)
        except (OSError, ValueError) as error:
            package = " On Debian, install dataset-fashion-mnist." if source.installed else ""
            raise ConfigError(
                f"{address} could not be downloaded: {error}",
                f"Put {', '.join(FILES)} (gzipped or not) in {cache}, "
                f"or name their folder with data.path=.{package}",
            ) from None
    return files


def _download(address: str, path: Path, md5: str) -> Path:
    import pooch

    console.say(f"Downloading {address}")
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=20)
    return Path(pooch.retrieve(address, f"md5:{md5}", path.name, path.parent, None, downloader))


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    again = "Download or copy it again."
    try:
        with path.open("rb") as file:
            # By content: browsers unpack a .gz and keep its name.
            zipped = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if zipped else path.open("rb") as file:
            header = file.read(start := 4 + 4 * dimensions)
            if len(header) < start or header[:4] != bytes([0, 0, 8, dimensions]):
                kind = "images" if dimensions == 3 else "labels"
                raise ConfigError(f"{path} is not an IDX file of {kind}.", again)
            shape = struct.unpack(f">{dimensions}I", header[4:])
            claimed, held = math.prod(shape), path.stat().st_size - start
            # Deflate shrinks nothing by more than about 1,032 times.
            if zipped and claimed <= 1040 * path.stat().st_size:
                require_memory(claimed, path, "Unzip it: it is then read as needed.")
                content = bytearray()
                while len(content) <= claimed and (chunk := file.read(_CHUNK)):
                    content += chunk
                held = len(content)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is truncated or damaged: {error}", again) from None
    if held != claimed or not claimed:
        cause = "is truncated" if held < claimed else "is damaged"
        raise ConfigError(
            f"{path} {cause}: its header claims {claimed:,} bytes, and it holds {held:,}.", again
        )
    if zipped:
        return np.frombuffer(content, np.uint8).reshape(shape)
    if claimed < 256 * _CHUNK:
        return np.fromfile(path, np.uint8, offset=start).reshape(shape)
    return np.memmap(path, np.uint8, "r", start, shape)
