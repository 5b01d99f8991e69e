"""Digests of a user's function: its file, its own code, and the values that are bound to it.

The files alone would not tell `partial(train, model="vit")` from `partial(train, model="resnet")`,
and a notebook has none. The names of what is not a file begin with `<`.
"""

import dis
import hashlib
import inspect
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from runner.base.code_fingerprint import Fingerprint, fingerprint_files

_MAX_DEPTH = 5
# A larger dict is data.
_MOST_SETTINGS = 200


def fingerprint_function(function: object) -> Fingerprint:
    files, found = [], {}
    for name, value in dict(_parts("train", function, _MAX_DEPTH)).items():
        if isinstance(value, CodeType):
            files.append(Path(value.co_filename))
            value = [(code.co_code, code.co_names, _constants(code)) for code in _nested(value)]
        found[f"<{name}>"] = hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
    return fingerprint_files(files) | found


def _parts(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Of other objects only the type counts. So too of lists, which tend to collect results."""
    inner: dict[Any, Any] = {}
    if _is_constant(value):
        yield name, value
    elif isinstance(value, type):
        yield name, value.__qualname__
    elif isinstance(value, partial):
        given: dict[Any, Any] = dict(enumerate(value.args))
        given |= value.keywords
        yield f"{name}()", sorted(map(str, given))
        inner = {"": value.func}
        inner |= {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
    elif isinstance(value, MethodType):
        # An attribute that is None is mostly state that has yet to be set.
        own = getattr(value.__self__, "__dict__", {})
        inner = {"": value.__func__, "self": {k: v for k, v in own.items() if v is not None}}
    elif isinstance(value, FunctionType):
        yield name, value.__code__
        inner = _bound_values(value)
    elif isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value):
        inner = getattr(value, "__dict__", {})
    elif isinstance(value, dict):
        inner = value if len(value) <= _MOST_SETTINGS else {}
    elif depth == _MAX_DEPTH:
        inner = {"": value.__call__}
    else:
        yield name, type(value).__qualname__
    for key, each in inner.items() if depth else ():
        yield from _parts(f"{name}.{key}".rstrip("."), each, depth - 1)


def _bound_values(function: FunctionType) -> dict[str, Any]:
    """Its defaults, and the outer variables that it reads and does not assign."""
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    values = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    # What it calls in other modules is covered by their files.
    values = {
        k: v
        for k, v in values.items()
        if not isinstance(v, FunctionType) or v.__globals__ is function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    values |= {p.name: p.default for p in parameters if p.default is not p.empty}
    return {name: value for name, value in values.items() if name not in assigned}


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, str | int | float | PurePath | None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constants(code: CodeType) -> list[object]:
    return list(filter(_is_constant, code.co_consts))
