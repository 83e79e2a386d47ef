"""Call the command line in the test's own process, which saves the start of an interpreter."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from unittest import mock

from unstall.cli import main


class CommandOutput(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


def call_cli(*arguments, cwd="."):
    """Run `unstall` with these arguments, and return its status and output. `run` may only be given what it refuses."""
    argv = ["unstall", *map(str, arguments)]
    interrupt_handler, status = signal.getsignal(signal.SIGINT), 0
    previous_folder = os.getcwd()
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as stdout,
        tempfile.TemporaryFile("w+", encoding="utf-8") as stderr,
        mock.patch.multiple(sys, argv=argv, stdout=stdout, stderr=stderr),
    ):
        try:
            os.chdir(cwd)
            main()
        except SystemExit as error:
            status = error.code or 0
        finally:
            os.chdir(previous_folder)
            signal.signal(signal.SIGINT, interrupt_handler)
        stdout.seek(0)
        stderr.seek(0)
        return CommandOutput(argv, status, stdout.read(), stderr.read())
