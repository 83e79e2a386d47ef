"""Merge the rows of batches that come very quickly, so that a window holds few whatever their rate."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.runfile.codes import UNKNOWN, CallKind

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_BUCKET_NS = 50_000_000
_DENSE_GAP_NS = 2_000_000
_MIN_ROWS = 200


def counted(calls: RowArray, *, may_merge: bool) -> RowArray:
    """The calls with a column `batches`. A merged row starts with its first batch, and lasts as long as all waited."""
    start, end = calls["start"], calls["end"]
    if not may_merge or len(calls) < _MIN_ROWS or np.median(np.diff(start[-_MIN_ROWS:])) > _DENSE_GAP_NS:
        return _widened(calls, calls["kind"] == CallKind.BATCH)
    keys = calls["source"].astype(np.int64) << 32 | calls["epoch"]
    if (keys[1:] < keys[:-1]).any():
        order = np.argsort(keys, kind="stable")
        keys, calls = keys[order], np.take(calls, order)
        start, end = calls["start"], calls["end"]
    kinds, buckets, samples = calls["kind"], start // _BUCKET_NS, calls["samples"]
    joins = (keys[1:] == keys[:-1]) & (kinds[1:] == kinds[:-1]) & (buckets[1:] == buckets[:-1])
    firsts = np.flatnonzero(np.append(True, ~joins))
    rows = _widened(calls[firsts], np.diff(firsts, append=len(calls)) * (kinds[firsts] == CallKind.BATCH))
    rows["end"] = rows["start"] + np.add.reduceat(end - start, firsts)
    rows["flags"] = np.bitwise_or.reduceat(calls["flags"], firsts)
    total = np.add.reduceat(samples, firsts, dtype=np.int64)
    rows["samples"] = np.where((np.minimum.reduceat(samples, firsts) < 0) | (total >> 31 > 0), UNKNOWN, total)
    return rows[np.argsort(rows["start"], kind="stable")]


def _widened(calls: RowArray, batches: RowArray) -> RowArray:
    names = calls.dtype.names or ()
    rows = np.empty(len(calls), [*((name, calls.dtype[name]) for name in names), ("batches", "<i4")])
    for name in names:
        rows[name] = calls[name]
    rows["batches"] = batches
    return rows
