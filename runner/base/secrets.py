"""Keeping secrets out of everything that is printed or stored.

A secret is replaced as it comes in (`hide`), so configs, commands, labels and reports only ever
hold a stand-in: `REDACTED-1a2b3c4d`, or `${oc.env:NAME}` for a value from the environment. It is
put back (`reveal`) only for the code that needs it. What that code then prints or raises is
searched for the secrets (`redact`).

A stand-in depends on its secret alone, so two configs are equal exactly when they were before.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

from runner.base.credentials import (
    is_credential,
    issued_tokens,
    looks_random,
    named_credentials,
    url_passwords,
)
from runner.base.errors import ConfigError

PLACEHOLDER = re.compile(r"REDACTED-[0-9a-f]{8}")
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_STAND_IN = re.compile(f"{PLACEHOLDER.pattern}|{REFERENCE.pattern}")
# Also what is filled in later: `${key}`, a study's `{key}`, or a shell's `$NAME`.
_NO_SECRET = re.compile(rf"{PLACEHOLDER.pattern}|.*\$\{{|\{{[\w.*]+\}}?$|\$[A-Z_]+$|\?\?\?$")
# The `m` ends a terminal's code for a colour.
_WORD_START = r"(?:(?<![\w./-])|(?<=\dm))"
# How a script prints its settings: `password='abc'`, or a line that is `password: abc`.
_ASSIGNED = re.compile(r"""(?:(?:=|["']: ?)["']|(?:^|\n)[ \t]*[\w.-]+ ?[=:] ?["']?)\Z""")

# The secrets that this process has seen, by their stand-ins.
known: dict[str, Any] = {}


@cache
def digest(text: str) -> str:
    """Slow for a short text, so that a password cannot be guessed from it quickly."""
    rounds = 200_000 if len(text) < 20 else 1
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(text), b"runner", rounds)[:4].hex()


def hide(value: Any, name: str = "") -> Any:
    """`value` with a placeholder for each credential in it. `name` is the key that it has."""
    if isinstance(value, dict):
        # Everything under `credentials:` or `auth:` is one.
        inherits = is_credential(name, "text") and "_target_" not in value
        return {key: hide(item, name if inherits else str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide(item, flag or name) for flag, item in zip(_flags(value), value, strict=True)]
    if not isinstance(value, str | int | float):
        return value
    if is_credential(name, str(value)):
        if match := re.fullmatch(r"(\$\{oc\.env:\w+, *)'?([^'${}]+)'?\}", str(value)):
            return f"{match[1]}{hide(match[2], name)}}}"
        if not _NO_SECRET.match(str(value)):
            return _placeholder(value)
    if not isinstance(value, str):
        return value
    if not re.search("[=: ]", value):
        return _replace(value, issued_tokens(value), _placeholder)
    # One word of a command, rather than a line for a shell.
    key, _, rest = value.partition("=")
    if re.fullmatch(r"-[-\w.]+=.+|[+\w.]+=\S+", value) and is_credential(key, rest):
        return f"{key}={hide(rest, key)}"
    for find in (url_passwords, named_credentials, issued_tokens):
        value = _replace(value, find(value), _placeholder)
    return value


def reference_to(variable: str) -> str:
    """The stand-in for the value of an environment variable."""
    reference, value = f"${{oc.env:{variable}}}", os.environ[variable]
    # A path is no secret, and messages need it. A key in base64 may begin like one.
    is_path = value.startswith(("/", "~", "."))
    if is_path and is_credential(variable, value):
        is_path = os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    if not is_path:
        known[reference] = value
        hide(value)
    return reference


def note_environment() -> None:
    """Have `redact` look for the values of variables such as HF_TOKEN, and URLs' passwords."""
    for variable, value in os.environ.items():
        if is_credential(variable, value):
            reference_to(variable)
        for start, end in url_passwords(value):
            _placeholder(value[start:end])


def reveal(value: Any) -> Any:
    """`value` with the secrets that its stand-ins stand for."""
    if isinstance(value, Mapping):
        return {key: reveal(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(reveal, value))
    if not isinstance(value, str):
        return value
    if match := _STAND_IN.fullmatch(value):
        return _secret(match)
    return _STAND_IN.sub(lambda match: str(_secret(match)), value)


def redact(text: str, words: bool = True) -> str:
    """Other code's output or error message, without the secrets in it.

    A secret of under four characters is replaced only where the text names it as one, as in
    `password=abc`. So is one that could be an ordinary word or number, unless `words`.
    """
    stand_ins = {
        form: name for name, secret in [*known.items()] for form in _spellings(str(secret))
    }
    for form in sorted(stand_ins, key=len, reverse=True):
        if form not in text:
            continue
        if len(form) >= 16 or looks_random(form, length=6):
            text = text.replace(form, stand_ins[form])
        elif words and len(form) >= (4 if _is_of_a_credential(stand_ins[form]) else 8):
            parts = re.split(rf"{_WORD_START}{re.escape(form)}(?![\w/-]|\.\w)", text)
            text = stand_ins[form].join(parts)
    named = (
        span
        for span in named_credentials(text)
        if text[slice(*span)] in stand_ins or _is_a_value(text, *span)
    )
    spans = sorted(
        [*url_passwords(text), *issued_tokens(text), *named], key=lambda s: (s[0], -s[1])
    )
    return _replace(text, spans, lambda found: stand_ins.get(found, "REDACTED"))


def unredact(text: str) -> str:
    """For reading a score from redacted output: a password may also be a word of its line."""
    return _STAND_IN.sub(lambda match: str(known.get(match[0], match[0])), text)


def _placeholder(secret: Any) -> str:
    known[placeholder := f"REDACTED-{digest(str(secret))}"] = secret
    # Code that is given `Bearer abc` may print only the token.
    if match := re.fullmatch(r"(?:Bearer|Basic|Token) (\S+)", str(secret)):
        _placeholder(match[1])
    return placeholder


def _is_a_value(text: str, start: int, end: int) -> bool:
    """Whether what follows a credential's name is its value. Not in `Unexpected token: comma`."""
    if looks_random(text[start:end], length=8):
        return True
    before = text[max(0, start - 80) : start]
    return bool(_ASSIGNED.search(before)) and text[end : end + 1] in "'\"\r\n"


def _is_of_a_credential(stand_in: str) -> bool:
    """Not so for a variable that a config only refers to, which may hold any word."""
    match = REFERENCE.fullmatch(stand_in)
    return not match or is_credential(match[1], str(known[stand_in]))


def _secret(match: re.Match[str]) -> Any:
    if variable := match[1]:
        if variable not in os.environ:
            raise ConfigError(
                f"{match[0]} is needed, but the environment variable {variable} is not set.",
                f"Set it: export {variable}=...",
            )
        reference_to(variable)
        return os.environ[variable]
    if match[0] not in known:
        raise ConfigError(
            f"{match[0]} stands for a secret, which was not found.",
            "Put the secret in its place, or restore .secrets.json to the folder to be resumed.",
        )
    return known[match[0]]


def _flags(words: Sequence[Any]) -> list[str]:
    """For each word of a command, the flag such as `--token` whose value it is, if any."""
    texts = ["", *map(str, words)]
    return [
        before if re.fullmatch(r"--?\w[\w.-]*", before) and not word.startswith("--") else ""
        for before, word in pairwise(texts)
    ]


def _replace(text: str, spans: Iterable[tuple[int, int]], by: Callable[[str], str]) -> str:
    parts, done = [], 0
    for start, end in spans:
        if start >= done and not _NO_SECRET.match(text[start:end]):
            parts += [text[done:start], by(text[start:end])]
            done = end
    return "".join([*parts, text[done:]])


def _spellings(secret: str) -> set[str]:
    escaped = repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(os.fsencode(secret), safe="")
    # Output is copied line by line, and a script may strip the line break off a secret's end.
    lines = [line.strip() for line in secret.splitlines()]
    return {secret, unquote(secret), *escaped, *lines}
