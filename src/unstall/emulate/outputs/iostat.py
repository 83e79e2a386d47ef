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
from unstall.emulate.outputs import json_file, names

_PATIENCE_SECONDS = 10
_HEADER_END, _CLOSING = b'"statistics"', b"]}]}}\n"
_TURN_OFF = "or set workload.profiling.profiler=none"


def check(devices: Sequence[str] = ()) -> None:
    """Refuse a missing iostat, and a device that it does not know: it would record nothing, and say nothing."""
    for device in devices:
        _check_name(device)
    if shutil.which("iostat") is None:
        raise UnstallError(f"Profiling needs iostat, which is not on PATH. Install the sysstat package, {_TURN_OFF}.")
    for device in devices:
        with _start(["-d", "-o", "JSON", device]) as process:
            known = b'"disk_device"' in process.communicate()[0]
        if not known:
            raise UsageError(
                f"iostat knows no device {device!r}, named in profiling.iostat_devices. `iostat -d` lists them."
            )


@contextlib.contextmanager
def recorded(folder: Path, devices: Sequence[str]) -> Iterator[None]:
    """Write iostat.json while the body runs. Without `devices`, all are recorded. For one rank only."""
    check(devices)
    path = folder / names.IOSTAT
    failures: list[OSError] = []
    with _start(["-mdxtcy", "-o", "JSON", *devices, "1"]) as process:
        assert process.stdout is not None
        try:
            header = _header(process.stdout)
            file = path.open("xb", buffering=0)
        except BaseException as error:
            process.kill()
            if isinstance(error, OSError):
                raise json_file.cannot_write(path, error) from error
            raise
        # Through a pipe, so that iostat ends by itself if this process is killed.
        copier = threading.Thread(target=_copy, args=(header, process, file, failures), daemon=True)
        copier.start()
        try:
            yield
        finally:
            _stop(process)
            copier.join()
    if failures:
        raise json_file.cannot_write(path, failures[0])


def _check_name(device: str) -> None:
    # iostat would take anything else for an option or an interval.
    if not re.fullmatch(r"[A-Za-z/][\w/.:@+!-]{0,255}", device):
        raise UsageError(f"{device[:80]!r} in profiling.iostat_devices is no device. Use names such as sda or nvme0n1.")


def _start(arguments: Sequence[str]) -> subprocess.Popen[bytes]:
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
        raise UnstallError(f"Cannot start iostat: {error.strerror}. Install sysstat again, {_TURN_OFF}.") from error


def _header(output: IO[bytes]) -> bytes:
    lines = []
    for line in output:
        lines.append(line)
        if _HEADER_END in line:
            return b"".join(lines)
    raise UnstallError(f"This iostat writes no JSON. Install sysstat 11.6 or later, {_TURN_OFF}.")


def _copy(header: bytes, process: subprocess.Popen[bytes], file: IO[bytes], failures: list[OSError]) -> None:
    assert process.stdout is not None
    try:
        with file:
            file.write(header)
            for line in process.stdout:
                file.write(line)
            if process.wait() < 0:  # it had no chance to close its brackets
                file.write(_CLOSING)
    except OSError as error:
        failures.append(error)
        process.kill()


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)  # the one signal on which it completes the document
    try:
        process.wait(_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
