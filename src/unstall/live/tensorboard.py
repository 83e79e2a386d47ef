"""Write readings as TensorBoard scalars."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from unstall.common import extras
from unstall.common.errors import UnstallError
from unstall.live import metrics
from unstall.live.loop import Outlet
from unstall.live.status import Alert, Status

_FLUSH_SECONDS = 10


class Scalars(Outlet):
    """Adds one event file to the folder. The step is the run's age in seconds."""

    name = "writing for TensorBoard"

    def __init__(self, folder: Path) -> None:
        library = extras.need("tensorboardX", "tensorboard", "--tensorboard")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The path is absolute so that no name is taken for a URL, and the suffix keeps two monitors' files apart.
            self._writer = library.SummaryWriter(
                str(folder.absolute()), flush_secs=_FLUSH_SECONDS, filename_suffix=f".unstall-{os.getpid()}"
            )
        except OSError as error:
            raise UnstallError(f"Cannot write to {folder}: {error.strerror}. Choose a writable folder.") from error
        self._step = -1

    def show(self, status: Status, active: Sequence[Alert]) -> None:
        """At most once for each second of the run, and once more at its end."""
        if status.seconds is not None and (int(status.seconds) > self._step or not status.is_running):
            self._step = max(int(status.seconds), self._step + 1)
            for one in metrics.of(status, active):
                words = (f"{key}_{value}" if value.isdecimal() else value for key, value in one.labels.items())
                tag = "/".join([f"unstall_{one.name}", *(re.sub(r"[^\w.-]+", "_", word) for word in words)])
                self._writer.add_scalar(tag, one.value, self._step)

    def close(self) -> None:
        """Write what is left."""
        self._writer.close()
