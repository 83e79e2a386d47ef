"""Record the disks and the CPU once a second with sysstat's `iostat`."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.config.workload import Workload
from unstall.emulate.outputs import files

_EXIT_TIMEOUT_SECONDS = 10
_DEVICE_NAME = re.compile(r"[A-Za-z/][\w/.:@+!-]{0,255}")  # iostat takes anything else for an option or an interval.
_END_OF_HEADER = b'"statistics"'
_CLOSING_BRACKETS = b"]}]}}\n"
_OR_TURN_OFF = "or set workload.profiling.profiler=none"


def is_requested(workload: Workload) -> bool:
    return workload.workflow.profiling and workload.profiling.profiler == "iostat"


def check_iostat(devices: Sequence[str] = ()) -> None:
    """Raise UnstallError if iostat is missing, or if it does not know a device: it would silently record nothing."""
    for device in devices:
        if not _DEVICE_NAME.fullmatch(device):
            raise UsageError(
                f"{device[:80]!r} in profiling.iostat_devices is no device. Use names such as sda or nvme0n1."
            )
    if shutil.which("iostat") is None:
        raise UnstallError(
            f"Profiling needs iostat, which is not on PATH. Install the sysstat package, {_OR_TURN_OFF}."
        )
    for device in devices:
        with _start_iostat(["-d", "-o", "JSON", device]) as process:
            output, _ = process.communicate()
        if b'"disk_device"' not in output:
            raise UsageError(
                f"iostat knows no device {device!r}, named in profiling.iostat_devices. `iostat -d` lists them."
            )


@contextlib.contextmanager
def record_iostat(folder: Path, devices: Sequence[str]) -> Iterator[None]:
    """Write iostat.json while the block runs, for the given devices or else for all. Only one rank may call this."""
    check_iostat(devices)
    path = folder / files.IOSTAT
    write_errors: list[OSError] = []
    with _start_iostat(["-mdxtcy", "-o", "JSON", *devices, "1"]) as process:
        assert process.stdout is not None
        try:
            header = _read_header(process.stdout)
            file = path.open("xb", buffering=0)
        except BaseException as error:
            process.kill()
            if isinstance(error, OSError):
                raise files.write_error(path, error) from error
            raise
        # The output goes through a pipe, so that iostat ends by itself if this process is killed.
        copier = threading.Thread(target=_copy_output, args=(header, process, file, write_errors), daemon=True)
        copier.start()
        try:
            yield
        finally:
            _stop_iostat(process)
            copier.join()
    if write_errors:
        raise files.write_error(path, write_errors[0])


def _start_iostat(arguments: Sequence[str]) -> subprocess.Popen[bytes]:
    # Other locales write decimal commas, which are not JSON, and dates in other orders.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("S_TIME_")}
    try:
        return subprocess.Popen(
            ["iostat", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**environment, "LC_ALL": "C"},
        )
    except OSError as error:
        raise UnstallError(f"Cannot start iostat: {error.strerror}. Install sysstat again, {_OR_TURN_OFF}.") from error


def _read_header(output: IO[bytes]) -> bytes:
    header = b""
    for line in output:
        header += line
        if _END_OF_HEADER in line:
            return header
    raise UnstallError(f"This iostat writes no JSON. Install sysstat 11.6 or later, {_OR_TURN_OFF}.")


def _copy_output(header: bytes, process: subprocess.Popen[bytes], file: IO[bytes], errors: list[OSError]) -> None:
    assert process.stdout is not None
    try:
        with file:
            file.write(header)
            for line in process.stdout:
                file.write(line)
            if process.wait() < 0:  # It was killed before it could close the document.
                file.write(_CLOSING_BRACKETS)
    except OSError as error:
        errors.append(error)
        process.kill()


def _stop_iostat(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)  # Only on this signal does it complete the document.
    try:
        process.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
