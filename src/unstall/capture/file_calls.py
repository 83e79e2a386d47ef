"""Tell the library of `--io` where to write, and how to see Python's stacks."""

from __future__ import annotations

import atexit
import faulthandler
import os

# As in native/log.h. The library takes faulthandler's handler for itself, so no signal is handled or sent.
_PRIVATE_DESCRIPTOR = 0x7FFFFFF0
_STACK_SIGNAL = 32
_NO_MORE_STACKS = b"\0"


def join(folder: str) -> None:
    """Nothing happens if the library is not loaded, as when a launcher has dropped LD_PRELOAD."""
    if _tell(os.fsencode(folder)):
        try:
            faulthandler.register(_STACK_SIGNAL, _PRIVATE_DESCRIPTOR, all_threads=False)
        except OSError:  # another preloaded library has answered for sigaction; calls are recorded without stacks
            return
        atexit.register(_tell, _NO_MORE_STACKS)  # before the frames of daemon threads are freed


def _tell(order: bytes) -> bool:
    try:
        return bool(os.write(_PRIVATE_DESCRIPTOR, order))
    except OSError:
        return False
