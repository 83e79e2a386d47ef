"""Call the command line in the test's own process, which saves the start of an interpreter."""

import signal
import subprocess
import sys
import tempfile
from unittest import mock

from unstall.cli import main


def call_cli(*arguments):
    """Run `unstall` with these arguments, and return its status and output. `run` may only be given what it refuses."""
    argv = ["unstall", *map(str, arguments)]
    interrupt_handler, status = signal.getsignal(signal.SIGINT), 0
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as stdout,
        tempfile.TemporaryFile("w+", encoding="utf-8") as stderr,
        mock.patch.multiple(sys, argv=argv, stdout=stdout, stderr=stderr),
    ):
        try:
            main()
        except SystemExit as error:
            status = error.code or 0
        finally:
            signal.signal(signal.SIGINT, interrupt_handler)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(argv, status, stdout.read(), stderr.read())
