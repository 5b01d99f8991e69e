"""Typed config keys: a signature is a schema, and each annotation carries its parser."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Annotated, Any, get_origin

from runner.base.errors import ConfigError, UnknownKeyError, show, suggest

Parser = Callable[[Any], Any]


class Invalid(ValueError):
    """Raised by a parser. `problem` continues a sentence that starts with `key=value`."""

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
    """Parse `values` by the annotated parameters of `schema`, filling in its defaults."""
    keys = keys_of(schema)
    known = {*keys, *also_known}
    for name, value in values.items():
        if name not in known:
            raise UnknownKeyError(f"{prefix}{name}", value, known, owner)
    parsed = {}
    for name, (parser, default) in keys.items():
        value = values.get(name, default)
        if value is inspect.Parameter.empty:
            raise ConfigError(f"{prefix}{name} is required.", f"Add {prefix}{name}=...")
        parsed[name] = read_value(parser, value, prefix + name)
    return parsed


def read_value(parser: Parser, value: Any, key: str) -> Any:
    try:
        return parser(value)
    except Invalid as error:
        raise ConfigError(f"{key}={show(value)} {error.problem}.", error.fix) from None


@cache
def keys_of(schema: Callable[..., Any]) -> dict[str, tuple[Parser, Any]]:
    """The parser and the default of each config key that `schema` takes."""
    return {
        name: (parameter.annotation.__metadata__[0], parameter.default)
        for name, parameter in inspect.signature(schema).parameters.items()
        if get_origin(parameter.annotation) is Annotated
    }


def number(value: Any) -> float:
    """A finite number, also when it was quoted."""
    try:
        if isinstance(value, bool):
            raise TypeError
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        raise Invalid("is not a number", "Write one like 3, 0.01 or 1e-3.") from None
    if not math.isfinite(result):
        raise Invalid("is not finite", "Write a number like 0.01 or 1e-3.")
    return result


def number_where(holds: Callable[[float], bool], problem: str, wanted: str) -> Parser:
    def parse(value: Any) -> float:
        result = number(value)
        if not holds(result):
            raise Invalid(problem, f"Use {wanted}.")
        return result

    return parse


def integer(least: int) -> Parser:
    def parse(value: Any) -> int:
        fix = f"Use a whole number, {least} or more."
        try:
            result = number(value)
        except Invalid as error:
            raise Invalid(error.problem, fix) from None
        if not result.is_integer():
            raise Invalid("is not a whole number", fix)
        if result < least:
            raise Invalid("is too small", fix)
        return value if isinstance(value, int) else int(result)

    return parse


def flag(value: Any) -> bool:
    word = show(value).lower()
    if word not in ("true", "false"):
        raise Invalid("is neither true nor false", "Use true or false.")
    return word == "true"


def text(value: Any) -> str:
    if value is None or isinstance(value, list | dict):
        raise Invalid("is not text", "Give one word, or a quoted string.")
    return show(value)


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise Invalid("is a single value, not a set of keys", "Write it like {key:value}.")
    return value or {}


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        if value not in options:
            hint = suggest(show(value), options)
            raise Invalid("is not an option", f"{hint}Use one of: {', '.join(options)}.")
        return str(value)

    return parse


def optional(parser: Parser) -> Parser:
    # Hydra reads Python's `None` as a string.
    return lambda value: None if value in (None, "None") else parser(value)


def list_of(parser: Parser, length: int | None = None) -> Parser:
    def parse(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if length is not None and len(items) != length:
            raise Invalid(f"does not hold {length} values", "Write them in brackets: [a,b].")
        parsed = []
        for item in items:
            try:
                parsed.append(parser(item))
            except Invalid as error:
                raise Invalid(f"holds {show(item)}, which {error.problem}", error.fix) from None
        return tuple(parsed)

    return parse


non_negative = number_where(lambda x: x >= 0, "is negative", "0 or more")
positive = number_where(lambda x: x > 0, "is not positive", "a number above 0")
below_one = number_where(lambda x: 0 <= x < 1, "is out of range", "at least 0 and less than 1")
up_to_one = number_where(lambda x: 0 <= x <= 1, "is out of range", "a number from 0 to 1")

NonNegative = Annotated[float, non_negative]
Positive = Annotated[float, positive]
BelowOne = Annotated[float, below_one]
UpToOne = Annotated[float, up_to_one]
Betas = Annotated[tuple[float, float], list_of(below_one, length=2)]
Natural = Annotated[int, integer(0)]
Count = Annotated[int, integer(1)]
Flag = Annotated[bool, flag]
Text = Annotated[str, text]
OptionalText = Annotated[str | None, optional(text)]
