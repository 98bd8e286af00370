"""Becomes the `gpuarena` command, which lies in the package."""

import os
import signal
import sys

from . import PREFIX


def main() -> None:
    # Python ignores these, and the program that `gpuarena run` starts would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(PREFIX / "bin/gpuarena", ["gpuarena", *sys.argv[1:]])


if __name__ == "__main__":
    main()
