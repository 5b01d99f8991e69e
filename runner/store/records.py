"""Reading and writing our JSON files, each of which holds one dataclass."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from runner.base.errors import ConfigError
from runner.base.files import write_json
from runner.schema.keys import adapter
from runner.store import migrate

T = TypeVar("T")


def write_record(path: Path, record: Any) -> None:
    """The file says which format it has."""
    write_json(path, {"format": migrate.current_format(path.name), **asdict(record)})


def read_record(path: Path, schema: type[T], required: Iterable[str] = ()) -> T:
    """Converts an earlier format, and refuses a later one or a damaged file.

    The file must have the `required` fields, though the schema has defaults for them.
    """
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise _damaged(path, "it is not whole JSON") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ConfigError(f"{path} was not written by runner.")
    try:
        record = migrate.upgrade(path, record)
    except (KeyError, TypeError, AttributeError):
        raise _damaged(path, f"it does not have the fields of format {record['format']}") from None
    if missing := [name for name in required if name not in record]:
        raise _damaged(path, f"{missing[0]}: Field required")
    return parse_record(record, schema, path)


def parse_record(record: Any, schema: type[T], path: Path) -> T:
    """Check the types of plain values that were read from `path`. Unknown fields are ignored,
    so a later version can add some without raising the format."""
    try:
        parsed: T = adapter(schema).validate_python(record)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    return parsed


def _damaged(path: Path, problem: str) -> ConfigError:
    return ConfigError(f"{path} is damaged ({problem}).", "Restore it, or use another folder.")
