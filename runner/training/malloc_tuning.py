"""Tuning glibc's malloc, which by default returns large freed blocks to the system.

Every update would then have to fault its memory pages in again.
"""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MB = 2**20


@cache
def keep_freed_memory() -> None:
    """Keep freed blocks for the rest of the process, unless the user has tuned malloc."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MB)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * _MB)
