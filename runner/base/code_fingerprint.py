"""Digests of the user's code, to notice that it has changed since earlier runs were made.

Nothing is imported or run: imports are read from the source. Installed libraries are left out.
"""

import ast
import hashlib
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

# Each file's digest, by its path from the working folder.
Fingerprint = dict[str, str]

# A larger file is data or weights. Its size and this much of its start stand for it.
_MAX_BYTES = 2**26
_NOT_THE_USERS = (Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve())


def fingerprint_modules(names: Iterable[str]) -> Fingerprint:
    """`names` are dotted paths, which may go on past the module: `models.vit.ViT`.

    An edit to a comment does not change it.
    """
    roots = _import_roots(Path.cwd())
    found = fingerprint_files(path for name in names for path in _module_files(name, roots))
    for name in found:
        with suppress(OSError):
            found[name] = _digest_of_syntax(Path(name).read_bytes()) or found[name]
    return found


def fingerprint_command(words: Sequence[str]) -> Fingerprint:
    return fingerprint_files(_named_files(words))


def fingerprint_files(paths: Iterable[Path]) -> Fingerprint:
    """Of these files, the user's modules that they import, and the files that a script names."""
    found, waiting = {}, [(path, _import_roots(path.resolve().parent)) for path in paths]
    while waiting:
        path, roots = waiting.pop()
        if (name := _name(path)) in found or _is_installed(path.resolve()):
            continue
        with suppress(OSError), path.open("rb") as file:
            content = file.read(_MAX_BYTES)
            found[name] = hashlib.sha256(b"%d" % path.stat().st_size + content).hexdigest()[:16]
            first_line = content[:200].partition(b"\n")[0]
            if path.suffix == ".py" or re.match(rb"#!.*python", first_line):
                waiting += [(each, roots) for each in _imported_files(content, path, roots)]
            elif path.suffix in (".sh", ".bash") or first_line.startswith(b"#!"):
                named = _named_files([content.decode(errors="replace")], path.parent)
                waiting += [(each, _import_roots(each.resolve().parent)) for each in named]
    return dict(sorted(found.items()))


def changed_files(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A file that only `now` has is no change: to import it, another file had to change.

    Nor is a value that only `earlier` has, which has a name like `<train.model>`.
    """
    kept = {name: digest for name, digest in earlier.items() if name in now or name[0] != "<"}
    return [name for name, digest in kept.items() if now.get(name) != digest]


def is_source(name: str) -> bool:
    """Another file that a command names may be one that it writes."""
    return name.endswith((".py", ".sh", ".bash"))


def _name(path: Path) -> str:
    path, here = path.resolve(), Path.cwd()
    return str(path.relative_to(here) if here in path.parents else path)


def _is_installed(path: Path) -> bool:
    in_library = {"site-packages", "dist-packages"} & {*path.parts}
    is_python = re.fullmatch(r"python[\d.]*", path.name)
    return bool(in_library or is_python) or any(map(path.is_relative_to, _NOT_THE_USERS))


def _import_roots(folder: Path) -> list[Path]:
    """Where a script in this folder may import from. Many add their parent folder to the path."""
    listed = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    roots = [folder, Path.cwd(), *(Path(each).resolve() for each in listed), folder.parent]
    roots += [folder.parent / "src", Path.cwd() / "src"]
    return [root for root in dict.fromkeys(roots) if not _is_installed(root)]


def _named_files(words: Sequence[str], *folders: Path) -> Iterator[Path]:
    """Also those within a word, as in `--config=a.yaml` or `bash -c "python train.py"`."""
    pieces = [piece for word in words for piece in (word, *re.split(r"""[\s=,;'"]+""", word))]
    for piece in dict.fromkeys(pieces):
        for folder in (Path(), *folders):
            with suppress(OSError, ValueError, RuntimeError):
                if (path := folder / Path(piece).expanduser()).is_file():
                    yield path
    roots = _import_roots(Path.cwd())
    for module in re.findall(r"(?:\s-m|\s--module|\bimport|\bfrom)\s+([\w.]+)", " ".join(words)):
        yield from _module_files(f"{module}.__main__", roots)


def _parse(source: bytes) -> ast.Module | None:
    with (
        suppress(SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.parse(source)
    return None


@lru_cache(maxsize=1024)
def _digest_of_syntax(source: bytes) -> str | None:
    with suppress(RecursionError):
        if tree := _parse(source):
            return hashlib.sha256(ascii(ast.unparse(tree)).encode()).hexdigest()[:16]
    return None


@lru_cache(maxsize=1024)
def _imports(source: bytes) -> list[ast.AST]:
    nodes = ast.walk(tree) if (tree := _parse(source)) else ()
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def _imported_files(source: bytes, path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    for node in _imports(source):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            own = path.resolve().parents[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), own)
                if node.level and not node.module:
                    yield from _module_files("__init__", own)


def _module_files(name: str, roots: Sequence[Path]) -> list[Path]:
    """The files that importing it would run: the module's, and its packages' `__init__.py`."""
    parts = name.split(".")
    for root in roots:
        stems = [root.joinpath(*parts[: count + 1]) for count in range(len(parts))]
        files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
        # Not Path.is_file, which raises in a folder that may not be entered.
        if found := list(filter(os.path.isfile, files)):
            return found
    return []
