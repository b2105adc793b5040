"""The entry point of the `crai-batch` command."""

import os
import signal
import sys

from . import _native


def main() -> int:
    """Run the command line, and return its exit status."""
    # Python's handler only sets a flag, which the native command would never read.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command([os.path.abspath(sys.argv[0]), *sys.argv[1:]])
