"""Snapshots of a user's object. Compare two of them to tell whether using it has changed it."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_DEEPEST, _WIDEST = 6, 1000
MODULE_INTERNALS = vars(torch.nn.Module()).keys() - {"training"}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = {int, float, str}
# Their state is derived from where a run is.
_GLOBAL = (torch.default_generator, np.random.mtrand._rand, random._inst)


def state_of(owner: Any) -> list[Any]:
    """A snapshot of its attributes. For a module, of those that `state_dict` leaves out."""
    return [_mark(value) for value in _held(owner, _DEEPEST, set())]


def generators_of(owner: Any) -> list[Any]:
    """A snapshot of the random generators that it holds, other than the global ones."""
    held = _held(owner, _DEEPEST, set())
    return [_mark(v) for v in held if type(v) not in _PLAIN and isinstance(v, _GENERATORS)]


def code_of(model: torch.nn.Module, task: Any) -> list[Any]:
    """All that has a say in scoring a batch: the task, the modules and their hooks."""
    modules = [*model.modules(), *(task.modules() if isinstance(task, torch.nn.Module) else ())]
    tables = [hooks for m in modules for hooks in (m._forward_pre_hooks, m._forward_hooks)]
    everywhere = torch.nn.modules.module
    tables += [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]
    return [task, *modules, *(hook for hooks in tables for hook in hooks.values())]


def outline_of(owner: Any) -> list[Any]:
    """A snapshot of its attributes' types, which shows if it has gained one, like an open file."""
    return list(map(type, _held(owner, _DEEPEST, set())))


def _held(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    parts = _parts(value) if depth else None
    if parts is None:
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        yield len(parts)
        for part in islice(parts, _WIDEST):
            # A dataset's lists of token ids hold a million of these.
            if type(part) in _PLAIN:
                yield part
            else:
                yield from _held(part, depth - 1, seen)


def _parts(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, type, ModuleType, *_GENERATORS)):
        return None
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, id(value.__func__)]
    if isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                cells.append(cell.cell_contents)
        return [value.__code__, *cells, *(value.__defaults__ or ()), *vars(value).values()]
    if isinstance(value, torch.nn.Module):
        # `fully_shard` keeps its own state in attributes too.
        names = [name for name in vars(value) if not name.startswith("__composable_api")]
        own = [vars(value)[name] for name in names if name not in MODULE_INTERNALS]
        return [*own, *map(value._buffers.get, sorted(value._non_persistent_buffers_set))]
    if not hasattr(value, "__dict__"):
        return None
    of_its_class = [item for kind in type(value).__mro__ for item in vars(kind).values()]
    return [*vars(value).values(), *(g for g in of_its_class if isinstance(g, _GENERATORS))]


def _mark(value: Any) -> Any:
    if any(value is shared for shared in _GLOBAL) or isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return state_of(value.get_state(legacy=False))
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        value = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    return repr(value) if isinstance(value, int | float | str | np.generic | None) else id(value)
