"""Tell the preloaded library where to write, and how to see Python's stacks. This runs in the user's processes."""

from __future__ import annotations

import atexit
import faulthandler
import os

# These match log.h. The library takes faulthandler's handler for itself, so no signal is ever handled or sent.
_PRIVATE_DESCRIPTOR = 0x7FFFFFF0
_STACK_SIGNAL = 32
_STOP_TAKING_STACKS = b"\0"


def start_io_log(folder: str) -> None:
    """Log this process's file calls into the folder. Do nothing if the library is not loaded."""
    if _send_to_library(os.fsencode(folder)):
        try:
            faulthandler.register(_STACK_SIGNAL, _PRIVATE_DESCRIPTOR, all_threads=False)
        except OSError:  # another preloaded library handled sigaction, so calls are logged without stacks
            return
        atexit.register(_send_to_library, _STOP_TAKING_STACKS)  # before the frames of daemon threads are freed


def _send_to_library(command: bytes) -> bool:
    try:
        return bool(os.write(_PRIVATE_DESCRIPTOR, command))
    except OSError:
        return False
