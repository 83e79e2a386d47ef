"""Measure how busy and how full the GPUs were, from NVML's readings."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.result import Gpu
from unstall.analysis.system.attempts import system_streams_by_host
from unstall.runfile.codes import CallKind
from unstall.runfile.events import GpuCard
from unstall.runfile.run import Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray


def measure_gpus(run: Run) -> tuple[Gpu, ...]:
    """Return the figures of the GPUs that the trainers are known to use, or else of all that the program could see."""
    gpus = []
    for host, system in system_streams_by_host(run).items():
        start, end = _training_interval(run, host)
        for card in _cards_in_use(run, system):
            readings = system.gpu[system.gpu["gpu"] == card.index]
            peak = int(readings["memory"].max(initial=-1))
            gpus.append(
                Gpu(
                    host=host,
                    index=card.index,
                    name=card.name,
                    utilisation=_mean_utilisation(readings, start, end),
                    peak_bytes=peak if peak >= 0 else None,
                    total_bytes=card.memory_bytes,
                )
            )
    return tuple(gpus)


def unread_gpu_notes(run: Run) -> list[str]:
    """Return a note if a trainer used a GPU that was not read. NVML's own failures have notes in the system stream."""
    systems = [stream for stream in run.streams if stream.process.kind == "system"]
    if not any(stream.cards for stream in run.streams if stream.process.kind == "consumer"):
        return []
    if not systems or any(system.notes or _cards_in_use(run, system) for system in systems):
        return []
    unread = "The GPU's utilisation and memory were not read."
    if any(system.cards for system in systems):
        return [f"{unread} Name it in CUDA_VISIBLE_DEVICES before unstall starts, and a MIG instance by its UUID."]
    return [f"{unread} They need NVIDIA's driver, and NVML: pip install 'unstall[gpu]'."]


def _cards_in_use(run: Run, system: Stream) -> list[GpuCard]:
    """Return the system stream's GPUs that its host's trainers use. There are none if the program chose others."""
    on_host = (stream for stream in run.streams if stream.process.host == system.process.host)
    trainers = (stream for stream in on_host if stream.process.kind == "consumer")
    used_uuids = {card.uuid for trainer in trainers for card in trainer.cards.values() if card.uuid}
    cards = list(system.cards.values())
    # torch gives no prefix, and for a MIG instance it may give the UUID of the whole GPU.
    matched = [card for card in cards if (card.uuid or "").replace("MIG-", "GPU-") in used_uuids]
    return matched or [card for card in cards if not used_uuids or (card.uuid or "").startswith("MIG-")]


def _mean_utilisation(readings: RowArray, start: float, end: float) -> float | None:
    """Return a GPU's utilisation between two times, as a fraction of 1."""
    # Readings thin out as a run goes on, so each counts for the time since the one before.
    times = readings["time"]
    weights = np.diff(np.maximum(times, start if np.isfinite(start) else 0), prepend=times[:1])
    counted = (readings["utilisation"] >= 0) & (times >= start) & (times <= end) & (weights > 0)
    if not counted.any():
        return None
    return float(np.average(readings["utilisation"][counted], weights=weights[counted])) / 100


def _training_interval(run: Run, host: str) -> tuple[float, float]:
    """Return the times of the host's first and last batch, or all time if it had none."""
    tables = (stream.calls for stream in run.streams if stream.process.host == host)
    arrivals = [times for calls in tables if len(times := calls["end"][calls["kind"] == CallKind.BATCH])]
    if not arrivals:
        return -np.inf, np.inf
    return min(times.min() for times in arrivals), max(times.max() for times in arrivals)
