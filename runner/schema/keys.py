"""Typed config keys: a signature is a schema, and pydantic checks values against its annotations.

A parameter is a config key if its annotation holds a `Literal` or one of the `Annotated` types
below, such as `Count`, `Positive | None` or `ListOf[Text]`. The runner passes the other parameters.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from annotated_types import Ge, Gt, Le, Lt
from pydantic import (
    AllowInfNan,
    BeforeValidator,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)

from runner.base.errors import ConfigError, UnknownKeyError, show, suggest

T = TypeVar("T")

_NOT_A_NUMBER = ("is not a number", "Write one like 3, 0.01 or 1e-3.")
_NOT_WHOLE = ("is not a whole number", "Write one like 3.")
_NOT_A_FLAG = ("is neither true nor false", "Use true or false.")
# By the type of pydantic's error: the problem and the fix.
_MESSAGES = {
    **dict.fromkeys(("float_type", "float_parsing"), _NOT_A_NUMBER),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), _NOT_WHOLE),
    **dict.fromkeys(("bool_type", "bool_parsing"), _NOT_A_FLAG),
    "finite_number": ("is not finite", "Write a number like 3, 0.01 or 1e-3."),
    "int_parsing_size": ("is too large", "Lower it."),
    "greater_than": ("is too small", "Use a number above {gt:g}."),
    "greater_than_equal": ("is too small", "Use {ge:g} or more."),
    "less_than": ("is too large", "Use a number below {lt:g}."),
    "less_than_equal": ("is too large", "Use {le:g} or less."),
    "dict_type": ("is a single value, not a set of keys", "Write it like {{key:value}}."),
}


class Invalid(ValueError):
    """Raised by a validator. `problem` continues a sentence that starts with `key=value`."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.problem = problem
        self.fix = fix


def read_keys(
    schema: Callable[..., Any],
    values: Mapping[str, Any],
    prefix: str,
    *,
    owner: str = "",
    also_known: Iterable[str] = (),
) -> dict[str, Any]:
    """Validate `values` against the parameters of `schema`, and fill in its defaults."""
    keys = keys_of(schema)
    known = {*keys, *also_known}
    for name, value in values.items():
        if name not in known:
            raise UnknownKeyError(f"{prefix}{name}", value, known, owner)
    parsed = {}
    for name, key in keys.items():
        value = values.get(name, key.default)
        if value is key.empty:
            raise ConfigError(f"{prefix}{name} is required.", f"Add {prefix}{name}=...")
        parsed[name] = read_value(key.annotation, value, prefix + name)
    return parsed


def read_value(annotation: Any, value: Any, key: str) -> Any:
    try:
        return validate(annotation, value)
    except Invalid as error:
        fix = f"{error.fix} Or use auto." if _AUTO_IS_NONE in get_args(annotation) else error.fix
        raise ConfigError(f"{key}={show(value)} {error.problem}.", fix) from None


def validate(annotation: Any, value: Any) -> Any:
    """`value` as the annotated type. Raises `Invalid`."""
    if NoneType in get_args(annotation) and value == "None":
        return None  # YAML reads Python's `None` as a string.
    try:
        return adapter(annotation).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
    context, given = error.get("ctx", {}), show(error["input"])
    if isinstance(cause := context.get("error"), Invalid):
        problem, fix = cause.problem, cause.fix
    elif error["type"] == "literal_error":
        options = context["expected"].replace(" or ", ", ").strip("'").split("', '")
        problem = "is not an option"
        fix = f"{suggest(given, options)}Use one of: {', '.join(options)}."
    elif context == {"ge": 0}:
        problem, fix = "is negative", "Use 0 or more."
    elif error["type"] in _MESSAGES:
        problem, fix = _MESSAGES[error["type"]]
        fix = fix.format(**context)
    else:
        problem, fix = "is not valid", f"{error['msg']}."
    if error["loc"] and isinstance(value, list | tuple | dict):
        problem = f"holds {given}, which {problem}"
    raise Invalid(problem, fix)


@cache
def keys_of(schema: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(schema).parameters
    return {name: each for name, each in parameters.items() if _is_key(each.annotation)}


def _is_key(annotation: Any) -> bool:
    return get_origin(annotation) in (Annotated, Literal) or any(map(_is_key, get_args(annotation)))


@cache
def adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _number(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, bool):
        raise Invalid(*_NOT_A_NUMBER)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)  # So that a quoted 1e3 is a whole number too.
    number = convert(value)
    # pydantic would drop what a subclass of int carries: see `units.StepsFromTokens`.
    return value if isinstance(value, type(number)) and isinstance(number, int) else number


def _text(value: Any) -> str:
    if value is None or isinstance(value, list | dict):
        raise Invalid("is not text", "Give one word, or a quoted string.")
    return show(value)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _two_values(value: Any) -> Any:
    if len(_as_list(value)) != 2:
        raise Invalid("does not hold 2 values", "Write them in brackets: [a,b].")
    return value


_AUTO_IS_NONE = BeforeValidator(lambda value: None if value == "auto" else value)

Number = Annotated[float, AllowInfNan(False), WrapValidator(_number)]
NonNegative = Annotated[Number, Ge(0)]
Positive = Annotated[Number, Gt(0)]
BelowOne = Annotated[NonNegative, Lt(1)]
UpToOne = Annotated[NonNegative, Le(1)]
Integer = Annotated[int, WrapValidator(_number)]
Natural = Annotated[Integer, Ge(0)]
Count = Annotated[Integer, Ge(1)]
Flag = Annotated[bool, "a config key"]
Text = Annotated[str, PlainValidator(_text)]
OptionalText = Text | None
# A single value stands for a list of one.
ListOf = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Pair = Annotated[tuple[T, T], BeforeValidator(_two_values)]
# `auto` is read as None.
OrAuto = Annotated[T | None, _AUTO_IS_NONE]
Betas = Pair[BelowOne]
