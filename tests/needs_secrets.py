"""A user's code that needs made-up secrets, and is careless with them."""

import os
from pathlib import Path

import parts

TOKEN, PASSWORD, API_KEY = "hf_Zq81MadeUpToken", "pa55-Wd7x", "sk-made9up4key"
URL = f"postgres://ann:{PASSWORD}@localhost/db"


def data(token, url, api_key, size=12, complain=False):
    assert (token, url, api_key) == (os.environ["MY_TOKEN"], URL, API_KEY)
    if complain:
        raise PermissionError(f"{url} refused {token} and {api_key!r}")
    return parts.blobs(size, val=3)


def net(complain_if=None, **keys):
    if complain_if and Path(complain_if).exists():
        raise PermissionError(f"refused {keys}")
    Path("given.log").write_text(repr(keys))
    return parts.anything()
