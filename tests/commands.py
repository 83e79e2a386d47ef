"""Call the `unstall` command in the test's own process, which saves starting Python each time."""

import io
import json
import os
import sys
from typing import NamedTuple
from unittest import mock

from unstall.cli import main


class CommandOutput(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def call_unstall(*arguments, cwd):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    previous_folder, status = os.getcwd(), 0
    os.chdir(cwd)
    try:
        with mock.patch.multiple(sys, argv=["unstall", *map(str, arguments)], stdout=stdout, stderr=stderr):
            main()
    except SystemExit as ending:
        status = ending.code or 0
    finally:
        os.chdir(previous_folder)
    return CommandOutput(status, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode())
