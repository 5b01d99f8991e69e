"""The Python values that a model and its task can read, found by following their bytecode.

A recorded update is replayed without its Python, and runs fork from a checkpoint that holds no
Python values. Both are right only while those values stay the same. The search starts at the
objects, and follows their attributes, their methods, and each global that a method names.
"""

import builtins
import dis
import io
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from runner.base.mutation_check import MODULE_INTERNALS

# Packages whose functions give the same result for the same arguments, or else run torch's kernels.
_PURE = {"torch", "numpy", "runner", "builtins", "math", "cmath", "operator", "_operator", "abc"}
_PURE |= {"functools", "_functools", "itertools", "collections", "contextlib", "dataclasses"}
_PURE |= {"enum", "types", "typing", "numbers", "copy", "warnings", "_warnings", "argparse"}
# Their functions that do not, or that reach values by a name that the bytecode does not show.
_IMPURE = {"input", "eval", "exec", "globals", "getattr", "__import__", "load", "from_file"}
_IMPURE |= {"fromfile", "loadtxt", "genfromtxt", "memmap", "datetime64", "get_rng_state"}
_IMPURE |= {"seed", "initial_seed", "manual_seed", "set_rng_state"}
# Methods that torch or the runner call.
_ENTRY_POINTS = {"forward", "backward", "train", "on_before_optimize", "on_after_optimize"}
_ENTRY_POINTS |= {"on_after_epoch", "__getattr__"}
_NEVER_CALLED = {"__repr__", "__getstate__", "__setstate__", "__init_subclass__"}
_PLAIN = (int, float, complex, str, bytes, np.generic, type(None))
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SEEDED_BY_US = (torch.default_generator, np.random.mtrand._rand, random._inst)
_MAX_VALUES, _MAX_BYTES = 20_000, 2**16
_ABSENT = object()

Read = Callable[[], list[Any]]
Write = Callable[[list[Any]], object]


class PythonState:
    """A snapshot of what `owners` can read. Installed packages are followed if `libraries`."""

    def __init__(self, owners: list[Any], libraries: bool = True) -> None:
        self._libraries, self._names = libraries, set(_ENTRY_POINTS)
        # An attribute is followed if any of the code names it, so search until no name is new.
        known = 0
        while known < len(self._names):
            known = len(self._names)
            self._search(owners)

    def changed(self) -> bool:
        return self._has_iterator or any(_differ(read(), old) for read, _, old in self._watched)

    def restore(self) -> None:
        for read, write, old in self._watched:
            if _differ(read(), old):
                write(old)

    def _search(self, owners: list[Any]) -> None:
        # Something that they use whose changes cannot be seen, such as the clock.
        self.unverifiable: str | None = None
        self._watched: list[tuple[Read, Write, list[Any]]] = []
        self._has_iterator = self._has_user_code = False
        seen: dict[int, Any] = {}
        waiting = deque(owners)
        while waiting and len(seen) < _MAX_VALUES:
            value = waiting.popleft()
            if id(value) not in seen and not isinstance(value, _PLAIN):
                seen[id(value)] = value
                waiting += self._follow(value)
        if waiting:
            self._give_up("more Python values than can be watched")
        if not self._has_user_code:
            # Only torch's code and ours run, and neither changes what it reads.
            self.unverifiable, self._watched, self._has_iterator = None, [], False

    def _follow(self, value: Any) -> Iterable[Any]:
        """Watch a value, and return the values that it leads to."""
        if isinstance(value, ModuleType):
            return self._watch_names(vars(value), self._names & vars(value).keys())
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value)
        if isinstance(value, _GENERATORS):
            return self._generator(value)
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, BuiltinFunctionType) and value.__module__:
            return self._require_pure(value.__module__, value.__name__)
        if isinstance(value, BuiltinFunctionType) or type(value).__name__ == "method-wrapper":
            return [value.__self__]
        return self._instance(value)

    def _function(self, function: FunctionType) -> list[Any]:
        found = [vars(function).get("__wrapped__")]
        for cell in function.__closure__ or ():
            # A cell is empty until its variable is first assigned.
            with suppress(ValueError):
                found += self._watch_attribute(cell, "cell_contents", partial(getattr, cell))
        module = function.__globals__.get("__name__", "")
        if not self._is_followed(module):
            return [*found, *self._require_pure(module, function.__name__)]
        self._has_user_code = True
        names, global_names, imports = _names_in(function.__code__)
        self._names |= names
        if imports:
            self._give_up("an import inside a function")
        found += self._watch_names(function.__globals__, global_names)
        found += [vars(builtins).get(name) for name in global_names - function.__globals__.keys()]
        found += map(sys.modules.get, imports)
        return [*found, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _class(self, kind: type) -> list[Any]:
        found: list[Any] = []
        foreign = [base for base in kind.__mro__ if not self._is_followed(base.__module__)]
        # torch's code may call any method that overrides one of its own.
        overriding = {name for base in foreign for name in vars(base) if not name.startswith("__")}
        # A model's or a task's constructor has run already. Other objects may be made in a call.
        skipped = _NEVER_CALLED | ({"__init__"} if "__call__" in dir(kind) else set())
        for base in kind.__mro__:
            if base in foreign:
                self._require_pure(base.__module__, base.__name__)
                # In case a user has replaced it.
                found.append(vars(base).get("forward"))
                continue
            for name, member in vars(base).items():
                special = name.startswith("__") and isinstance(member, FunctionType)
                if name not in skipped and (special or name in self._names or name in overriding):
                    found += self._watch_attribute(base, name, vars(base).get)
            if vars(base).get("__slots__"):
                self._give_up(f"the slots of a {base.__name__}")
        return found

    def _instance(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, Iterator | bytearray | memoryview | torch.jit.ScriptModule):
            # An iterator does not show how far it has come, so it always counts as changed.
            self._has_iterator |= isinstance(value, Iterator) and not isinstance(value, io.IOBase)
            return self._give_up(f"a {kind.__name__} object")
        if ".distributed." in kind.__module__ and not isinstance(value, nn.Module):
            # FSDP's hooks keep their own books.
            return []
        found: list[Any] = [kind]
        if isinstance(value, tuple | frozenset):
            found += value
        elif isinstance(value, dict):
            found += self._watch(lambda: [*value, *value.values()], partial(_refill, value))
        elif isinstance(value, list | set | deque):
            found += self._watch(partial(list, value), partial(_refill, value))
        if isinstance(value, nn.Module):
            own = {name for name in vars(value) if not name.startswith("__composable_api")}
            found += self._watch_names(vars(value), own - MODULE_INTERNALS)
            # A new attribute is a change too.
            self._watch(lambda: [len(vars(value))], lambda _: None)
            found += [value._modules, value._forward_hooks, value._forward_pre_hooks]
        elif self._is_followed(kind.__module__) or _origin(kind.__module__) == "pure":
            found.append(getattr(value, "__dict__", None))
            self._require_pure("numpy", getattr(value, "__dict__", {}).get("__name__", ""))
        return found

    def _array(self, array: Any) -> list[Any]:
        if isinstance(array, nn.Parameter) or nn.parameter.is_lazy(array):
            return []
        if isinstance(array, torch.Tensor):
            tensor = array
            self._watch(lambda: [0 if tensor.is_inference() else tensor._version], lambda _: None)
            # A write through `.data` or NumPy shows only in the values.
            readable = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_sparse
            if not readable or tensor.nbytes > _MAX_BYTES or tensor.dtype == torch.bfloat16:
                return []
            array = tensor.detach().resolve_conj().numpy()
        if array.nbytes > _MAX_BYTES or array.dtype.hasobject:
            return self._give_up("a large NumPy array")

        def write(old: list[bytes]) -> None:
            array[...] = np.frombuffer(old[0], array.dtype).reshape(array.shape)

        return self._watch(lambda: [array.tobytes()], write)

    def _generator(self, generator: Any) -> list[Any]:
        shared = any(generator is each for each in _SEEDED_BY_US)
        if shared or isinstance(generator, random.SystemRandom):
            return self._give_up("random numbers from Python or NumPy")
        if isinstance(generator, torch.Generator):
            return self._watch(
                lambda: [generator.get_state().numpy().tobytes()],
                lambda old: generator.set_state(torch.tensor(list(old[0]), dtype=torch.uint8)),
            )
        owner = getattr(generator, "bit_generator", generator)
        return self._watch(
            lambda: [pickle.dumps(owner.__getstate__())],
            lambda old: owner.__setstate__(pickle.loads(old[0])),
        )

    def _watch(self, read: Read, write: Write) -> list[Any]:
        self._watched.append((read, write, values := read()))
        return values

    def _watch_names(self, table: dict[str, Any], names: Iterable[str]) -> list[Any]:
        keys = sorted(names)

        def write(old: list[Any]) -> None:
            for key, value in zip(keys, old, strict=True):
                table[key] = value
                if value is _ABSENT:
                    del table[key]

        return self._watch(lambda: [table.get(key, _ABSENT) for key in keys], write)

    def _watch_attribute(self, owner: Any, name: str, get: Callable[[str], Any]) -> list[Any]:
        return self._watch(lambda: [get(name)], lambda old: setattr(owner, name, old[0]))

    def _is_followed(self, module: str) -> bool:
        return _origin(module) == "user" or (self._libraries and _origin(module) == "library")

    def _require_pure(self, module: str, name: str) -> list[Any]:
        if _origin(module) != "pure" or name in _IMPURE:
            self._give_up(f"{module}.{name}")
        return []

    def _give_up(self, what: str) -> list[Any]:
        self.unverifiable = self.unverifiable or what
        return []


@contextmanager
def changes_undone(owners: list[Any]) -> Iterator[None]:
    """Afterwards, put back what the user's code changed, so that the next run does not see it."""
    state = PythonState(owners, libraries=False)
    try:
        yield
    finally:
        state.restore()


def _origin(module: str) -> Literal["pure", "user", "library", "opaque"]:
    """`opaque` is compiled code, and the parts of the standard library that are not pure."""
    package = module.partition(".")[0]
    if package in _PURE and not module.startswith("numpy.random"):
        return "pure"
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    if package in (*sys.stdlib_module_names, "numpy"):
        return "opaque"
    if module != "__main__" and not path.endswith(".py"):
        return "opaque"
    return "library" if "site-packages" in path or "dist-packages" in path else "user"


@cache
def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """All the names that a function uses, those that are globals, and the modules it imports."""
    steps = list(dis.get_instructions(code))
    global_names = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    found = set(code.co_names), global_names, imports
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            for ours, theirs in zip(found, _names_in(nested), strict=True):
                ours |= theirs
    return found


def _differ(new: list[Any], old: list[Any]) -> bool:
    return len(new) != len(old) or any(
        a is not b and not (isinstance(a, _PLAIN) and type(a) is type(b) and a == b)
        for a, b in zip(new, old, strict=True)
    )


def _refill(container: Any, old: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(old) // 2
        container.update(dict(zip(old[:half], old[half:], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(old)
