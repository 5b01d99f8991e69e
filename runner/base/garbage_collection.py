"""Python's garbage collector would walk torch's million objects again and again.

A command tunes it for its own process. A program that calls the library keeps its own settings.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_tuned = False


def tune() -> None:
    global _tuned
    _tuned = True
    gc.set_threshold(50_000)


@contextmanager
def importing() -> Iterator[None]:
    """For large imports. What they make lives for good, so it is not searched for garbage."""
    if not (_tuned and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This moves every object to the oldest generation, without looking at any.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
