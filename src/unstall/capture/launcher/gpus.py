"""Read the GPUs through NVML, which numbers all of a machine's and knows nothing of CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN
from unstall.runfile.writer import StreamWriter

_NO_GPU = (9, 12)  # NVML's errors for a driver that is not loaded, and for a library that is not there


class Gpus:
    """Those that the program may use. There are none without a driver or the package nvidia-ml-py."""

    def __init__(self, writer: StreamWriter) -> None:
        self._writer = writer
        self._nvml: Any = None
        self._handles: dict[int, Any] | None = None

    def add(self, now: int) -> None:
        """Add a reading of each. The first starts NVML, which can take seconds."""
        try:
            if self._handles is None:
                self._handles = self._find()
            for index, handle in self._handles.items():
                busy = self._read(self._nvml.nvmlDeviceGetUtilizationRates, handle, "gpu")
                used = self._read(self._nvml.nvmlDeviceGetMemoryInfo, handle, "used")
                self._writer.add(layout.GPU, now, index, busy, used)
        except Exception as error:  # noqa: BLE001 - this process must live to pass on the program's exit status
            self._handles = {}
            if not isinstance(error, ModuleNotFoundError) and getattr(error, "value", None) not in _NO_GPU:
                self._writer.event("note", text=f"NVML failed ({error}), so the GPUs were not read from then on.")

    def _find(self) -> dict[int, Any]:
        import pynvml as nvml

        self._nvml = nvml
        nvml.nvmlInit()
        by_uuid = {}
        for number in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):  # CUDA does not count a GPU that it cannot open either
                handle = nvml.nvmlDeviceGetHandleByIndex(number)
                by_uuid[_text(nvml.nvmlDeviceGetUUID(handle))] = handle
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        # By default CUDA numbers unlike GPUs by their speed, which NVML does not tell. All are read then.
        by_speed = os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        if by_speed and _number(setting or "") is not None and len(set(map(self._name, by_uuid.values()))) > 1:
            setting = None
        handles = {}
        for index, uuid in enumerate(visible(setting, list(by_uuid))):
            try:
                handle = by_uuid[uuid] if uuid in by_uuid else nvml.nvmlDeviceGetHandleByUUID(uuid)
            except nvml.NVMLError:
                break
            total = self._read(nvml.nvmlDeviceGetMemoryInfo, handle, "total")
            name = self._name(handle)
            self._writer.event("card", index=index, name=name, uuid=uuid, memory_bytes=total if total > 0 else None)
            handles[index] = handle
        return handles

    def _name(self, handle: Any) -> str:
        try:
            return _text(self._nvml.nvmlDeviceGetName(handle))
        except (self._nvml.NVMLError, UnicodeDecodeError):
            return "unknown model"

    def _read(self, query: Any, handle: Any, field: str) -> int:
        try:
            return int(getattr(query(handle), field))
        except self._nvml.NVMLError:  # a MIG instance has no utilisation, and some GPUs no memory of their own
            return UNKNOWN


def visible(setting: str | None, uuids: list[str]) -> list[str]:
    """The UUIDs that CUDA would show, in its order.

    Like CUDA, this stops at the first entry that names no GPU, and shows none if one is named twice.
    """
    if setting is None:
        return uuids
    found = []
    for entry in map(str.strip, setting.split(",")):
        if (number := _number(entry)) is not None:
            matches = uuids[number : number + 1]
        elif entry.startswith("MIG-"):
            matches = [entry]
        else:
            matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in found:
            return []
        found += matches
    return found


def _number(entry: str) -> int | None:
    """CUDA reads the digits that an entry starts with, and ignores the rest."""
    return int(digits[1]) if (digits := re.match(r"\s*\+?([0-9]{1,9})", entry)) else None


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
