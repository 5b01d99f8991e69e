"""When glibc's malloc returns freed memory to the system.

By default it does so for every large block, and each update must then fault its pages in again.
"""

import ctypes
import gc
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


def release_freed_memory() -> None:
    """Collect garbage and return every free page. With torch loaded it takes about 0.1 s."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
