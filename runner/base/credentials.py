"""Recognizing credentials: by the name that a value is given, its place in a URL, or its shape."""

import re
from collections.abc import Iterator
from functools import lru_cache

# These match the end of a name that has been written in snake_case.
_CREDENTIAL = re.compile(
    r"(pass(word|wd|phrase)|secret|credential|(api|access|private|auth|license)_?key)s?"
    r"(_(key|value|string))?$"
    r"|(^|_)(auth|authorization|cookie|pwd|(wandb|hf|openai|account)_key|access_key_id)$"
)
_TOKEN = re.compile(r"token$|(^|_)pass$")
_TOKEN_OF_A_VOCABULARY = re.compile(
    r"(^|_)(pad|eos|bos|eot|cls|class|sep|unk|mask|start|end|stop|special|image|blank|per|num|n"
    r"|max|min|first|last|next|new)_token$"
)
# `label_key=species` is no credential, and `service_key=8f3aD0c1...` is one.
_CREDENTIAL_IF_RANDOM = re.compile(r"(^|_)(key|sig|signature|pat|bearer)$")
# Not a long run of digits, which may be a PIN.
NUMBER = re.compile(r"[-+]?(\d{1,6}|\d*\.\d+)(e[-+]?\d+)?")

_URL_USER = re.compile(
    # A password may hold an @ or a /, though it should not. A port is no password.
    r"://(?:\$\{[^\s}]*+\}|[^\s/:@])*+:(?!\d+[/?#])([^\s/]+|[^\s@]+)@"
    # Hosts of git repositories take a token in place of the user.
    r"|https?://([\w.~-]{16,}+)@"
)
# Tokens that say who issued them: Hugging Face, GitHub, GitLab, OpenAI, Anthropic, wandb, Slack,
# AWS and Google, and JSON web tokens.
_ISSUED = re.compile(
    r"(?:(?<![\w/-])|(?<=\dm))"
    r"((hf|gh[pousr])_[A-Za-z0-9]{30,}+|(github_pat_|glpat-|wandb_v1_|xox[abp]-)[\w-]{20,}+"
    r"|sk-(?=[\w-]{0,40}[A-Za-z0-9]{20})[\w-]++|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}+\.eyJ[\w-]++\.[\w-]++)(?!\w)"
)
_NAMED_VALUE = re.compile(
    # A name, unless it begins a `${...}`.
    r"(?<![\w.-])(?<!\$\{)(?P<name>(?P<flag>-)?[\w.-]++)[\"']?"
    # `=` or `:` or, after a flag, a space that no other flag follows.
    r"(?: ?[=:] ?|(?(flag),? ++(?![\"']?-)|(?!)))"
    # The value is only looked at, since it may hold other names.
    r"(?=[\"']?(?:Bearer|Basic|Token) ([^\s\"']++)|\"([^\"\n]++)\"|'([^'\n]++)'"
    r"|([^\s\"'&;]{0,4096}[^\s\"'&;,)\]}]))"
)


def is_credential(name: str, value: str) -> bool:
    """`name` is a key, a flag or an environment variable: `data.token`, `--apiKey`, `HF_TOKEN`."""
    kind = _kind(name)
    if kind is None or value.lower() in ("", "true", "false", "null", "none"):
        return False
    if kind is _TOKEN:
        return not NUMBER.fullmatch(value)
    return kind is _CREDENTIAL or looks_random(value, length=16)


@lru_cache(maxsize=4096)
def _kind(name: str) -> re.Pattern[str] | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2]).lower()
    words = words.strip("_0123456789")
    if name == "PWD" or _TOKEN_OF_A_VOCABULARY.search(words):
        return None
    kinds = _TOKEN, _CREDENTIAL, _CREDENTIAL_IF_RANDOM
    return next((kind for kind in kinds if kind.search(words)), None)


def looks_random(value: str, length: int) -> bool:
    """Whether it is at least this long, and mixes letters and digits, unlike a word or a number."""
    mixed = re.search("[0-9]", value) and re.search("[A-Za-z]", value)
    return len(value) >= length and bool(mixed) and not NUMBER.fullmatch(value)


def url_passwords(text: str) -> Iterator[tuple[int, int]]:
    """Where each starts and ends."""
    return (match.span(match.lastindex or 0) for match in _URL_USER.finditer(text))


def issued_tokens(text: str) -> Iterator[tuple[int, int]]:
    """Where each starts and ends. These need no name."""
    return (match.span() for match in _ISSUED.finditer(text))


def named_credentials(text: str) -> Iterator[tuple[int, int]]:
    """Where the values in `token=X`, `--token X` and `"token": "X"` start and end."""
    for match in _NAMED_VALUE.finditer(text):
        if is_credential(match["name"], match[value := match.lastindex or 0]):
            yield match.span(value)
