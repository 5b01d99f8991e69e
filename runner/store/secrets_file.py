""".secrets.json: the secrets that a folder needs to be resumed. Only its owner can read it."""

import json
import os
from contextlib import suppress
from pathlib import Path

from runner.base import secrets
from runner.base.files import atomic_write, writing_to

SECRETS = ".secrets.json"


def save_secrets(folder: Path, stored: object) -> None:
    """Keep those whose placeholders are in `stored`. A sweep's file serves its runs too."""
    needed = secrets.known.keys() & secrets.PLACEHOLDER.findall(str(stored))
    if needed and needed - _read(folder, *folder.parents).keys():
        kept = _read(folder) | {name: secrets.known[name] for name in sorted(needed)}
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / SECRETS, mode=0o600) as file:
                file.write(json.dumps(kept, indent=2).encode())


def load_secrets(folder: Path) -> None:
    secrets.known.update(_read(folder, *folder.parents) | secrets.known)


def _read(*folders: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    for path in (folder / SECRETS for folder in folders):
        # `secrets.reveal` reports what is missing. Someone else's file, in a shared parent such as
        # /tmp, must not put words into a command.
        with suppress(OSError, ValueError, AttributeError):
            if path.stat().st_uid == os.getuid():
                stored = json.loads(path.read_bytes()).items()
                found |= {name: v for name, v in stored if secrets.PLACEHOLDER.fullmatch(name)}
    return found
