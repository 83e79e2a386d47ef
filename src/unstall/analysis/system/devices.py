"""What the input cost the GPUs, and how busy they were."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.result import DeviceTimes, Gpu, Span
from unstall.analysis.system.attempts import system_streams_by_host
from unstall.runfile.codes import CallFlag, CallKind, DeviceMetric
from unstall.runfile.events import GpuCard
from unstall.runfile.run import Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_MIN_MEASURED = 4


def measure_device_times(
    group: LoaderRecording, steady: Span | None, warm: int, rewarmed: dict[str, int]
) -> DeviceTimes | None:
    """None if the loader's consumer used no CUDA device.

    `warm` is the batches of the warm-up, and `rewarmed` those after a restart, by the stream's name.
    """
    tables = [part.stream.device[np.isin(part.stream.device["source"], list(part.sources))] for part in group.consumers]
    rows = np.concatenate(tables)
    if not len(rows):
        return None
    lost = _lost_seconds(group, tables, warm, rewarmed, steady) if steady and steady.wait_seconds is not None else None
    copies, pinned = (
        rows[np.isin(rows["kind"], (DeviceMetric.COPY, DeviceMetric.PINNED_COPY))],
        rows[rows["kind"] == DeviceMetric.PINNED],
    )
    batch_of = np.unique(copies["time"], return_inverse=True)[1]
    batches, copied = int(batch_of.max(initial=-1)) + 1, int(copies["bytes"].sum())
    return DeviceTimes(
        name=next((card.name for part in group.consumers for card in part.stream.cards.values()), None),
        lost_seconds=lost,
        lost_fraction=lost / steady.seconds if lost is not None and steady and steady.seconds else None,
        # Few batches are timed, and one for which the allocator had to grow would outweigh the rest in a mean.
        copy_seconds=float(np.median(np.bincount(batch_of, copies["nanoseconds"]))) / 1e9 if batches else None,
        copy_bytes=copied // batches if batches else None,
        pinned_fraction=int(copies["bytes"][copies["kind"] == DeviceMetric.PINNED_COPY].sum()) / copied
        if copied
        else None,
        pinned_bytes=int(pinned["bytes"].max()) if len(pinned) else None,
    )


def _lost_seconds(
    group: LoaderRecording, tables: list[RowArray], warm: int, rewarmed: dict[str, int], steady: Span
) -> float | None:
    """The calls with events count as they are. The others are taken to be like those inside an epoch that have some."""
    pieces = []
    for part, table in zip(group.consumers, tables, strict=True):
        calls = part.calls[~np.isin(part.calls["kind"], (CallKind.RELEASED, CallKind.FREED))]
        calls = calls[np.argsort(calls["start"], kind="stable")]
        ends = calls["end"][calls["kind"] == CallKind.BATCH][: max(warm, rewarmed.get(part.stream.name, 0))]
        warm = max(warm - len(ends), 0)
        inner = (calls["kind"] == CallKind.BATCH) & (np.roll(calls["kind"], 1) != CallKind.OPENED)
        kept = (calls["start"] >= ends.max(initial=0)) & (calls["flags"] & CallFlag.OFF_MAIN == 0)
        calls, inner, rows = calls[kept], inner[kept], table[table["kind"] == DeviceMetric.LOST]
        at = np.searchsorted(calls["end"], rows["time"])
        within = np.append(calls["start"], np.iinfo(np.int64).max)[at] <= rows["time"]
        nanoseconds = np.full(len(calls), np.nan)
        nanoseconds[at[within]] = rows["nanoseconds"][within]
        pieces.append((nanoseconds / 1e9, (calls["end"] - calls["start"]) / 1e9, inner))
    lost, waited, inner = map(np.concatenate, zip(*pieces, strict=True))
    timed = ~np.isnan(lost)
    typical = timed & inner
    if typical.sum() < _MIN_MEASURED or waited[typical].sum() <= 0:
        return None
    # What exceeds the host's wait is work that the call queued, such as a copy. That goes by batches, not by waits.
    idle = np.minimum(lost[typical], waited[typical])
    unseen = max((steady.wait_seconds or 0) - waited[timed].sum(), 0) * idle.sum() / waited[typical].sum()
    queued = (lost[typical] - idle).mean() * (inner & ~timed).sum()
    return min(float(lost[timed].sum() + unseen + queued), steady.seconds)


def measure_gpus(run: Run) -> tuple[Gpu, ...]:
    """Those that the trainers are known to use, or else all that the program could see."""
    found = []
    for stream in system_streams_by_host(run).values():
        first, last = _training_time(run, stream)
        for card in _in_use(run, stream):
            rows = stream.gpu[stream.gpu["gpu"] == card.index]
            peak = int(rows["memory"].max(initial=-1))
            found.append(
                Gpu(
                    host=stream.process.host,
                    index=card.index,
                    name=card.name,
                    utilisation=_utilisation(rows, first, last),
                    peak_bytes=peak if peak >= 0 else None,
                    total_bytes=card.memory_bytes,
                )
            )
    return tuple(found)


def _in_use(run: Run, system: Stream) -> list[GpuCard]:
    """None of them if the program chose other GPUs for itself."""
    trainers = (s for s in run.streams if s.process.kind == "consumer" and s.process.host == system.process.host)
    used = {card.uuid for stream in trainers for card in stream.cards.values() if card.uuid}
    cards = list(system.cards.values())
    # torch gives no prefix, and for a MIG instance it may give the UUID of the whole GPU.
    matched = [card for card in cards if (card.uuid or "").replace("MIG-", "GPU-") in used]
    return matched or [card for card in cards if not used or (card.uuid or "").startswith("MIG-")]


def _utilisation(rows: RowArray, first: float, last: float) -> float | None:
    """Readings thin out as a run goes on, so each counts for the time since the one before."""
    times = rows["time"]
    seconds = np.diff(np.maximum(times, first if np.isfinite(first) else 0), prepend=times[:1])
    kept = (rows["utilisation"] >= 0) & (times >= first) & (times <= last) & (seconds > 0)
    return float(np.average(rows["utilisation"][kept], weights=seconds[kept])) / 100 if kept.any() else None


def _training_time(run: Run, system: Stream) -> tuple[float, float]:
    """From the host's first batch to its last; all the time if it had none."""
    tables = (stream.calls for stream in run.streams if stream.process.host == system.process.host)
    ends = [times for calls in tables if len(times := calls["end"][calls["kind"] == CallKind.BATCH])]
    return (min(t.min() for t in ends), max(t.max() for t in ends)) if ends else (-np.inf, np.inf)


def unread_gpu_notes(run: Run) -> list[str]:
    """On what could not be read. NVML's own failures are among the notes of the system stream."""
    systems = [stream for stream in run.streams if stream.process.kind == "system"]
    if not any(stream.cards for stream in run.streams if stream.process.kind == "consumer"):
        return []
    if not systems or any(stream.notes or _in_use(run, stream) for stream in systems):
        return []
    unread = "The GPU's utilisation and memory were not read."
    if any(stream.cards for stream in systems):
        return [f"{unread} Name it in CUDA_VISIBLE_DEVICES before unstall starts, and a MIG instance by its UUID."]
    return [f"{unread} They need NVIDIA's driver, and NVML: pip install 'unstall[gpu]'."]
