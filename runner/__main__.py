import os
import sys

from runner.base.console import outlast_readers
from runner.cli import main

if __name__ == "__main__":
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        # Under LC_ALL=C, Python could neither read an accent in a key nor open a path with one.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    outlast_readers()
    sys.exit(main(sys.argv[1:]))
