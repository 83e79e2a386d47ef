"""Names and binary layouts shared by the writer and the reader."""

from __future__ import annotations

import struct

FORMAT_NAME = "unstall-run"
FORMAT_VERSION = 2

MANIFEST, ATTACHED = "unstall-run.json", "unstall-attached"
MANIFEST_1, ATTACHED_1 = "manifest.json", "attached"  # in format 1
EMULATION = "emulation.json"
STREAM_SUFFIX, IO_SUFFIX = ".events", ".calls"
# Without the suffix: the kind, the host, the process's id, and a number that keeps the name unique.
STREAM_NAME = r"(?:consumer|worker|system)-[A-Za-z0-9._]{0,64}-[0-9]{1,10}-[0-9a-f]{8}"
IO_NAME = r"io-([A-Za-z0-9._]*)-([0-9]{1,10})-[0-9a-f]+"
# A benchmark keeps a run for each trial under TRIALS, with a TRIAL file in it.
TRIALS, TRIAL, FINISHED = "trials", "trial.json", "finished"

MAGIC = b"\x89UNSTALL"
FILE_HEADER = struct.Struct("<8sI")
BLOCK_HEADER = struct.Struct("<III")  # kind, length, CRC-32 of the payload
CHECKSUM = struct.Struct("<I")  # of the block header, so that a damaged length is not taken for a torn tail

MAX_MANIFEST_BYTES = 4 << 20
MAX_BLOCK_BYTES = 64 << 20
MAX_STREAMS = 1_000_000

EVENTS_BLOCK = 1
# Rows of `calls` for unremarkable batches, as 8-byte numbers: source and epoch, then start, end and samples of each.
QUICK_BLOCK = 7


class Table:
    """Rows of one fixed size. Each column is a name and a `struct` code."""

    def __init__(self, block: int, **columns: str) -> None:
        self.block = block
        self.columns = columns
        self.row = struct.Struct("<" + "".join(columns.values()))


CALLS = Table(2, start="q", end="q", source="I", epoch="I", kind="B", flags="B", samples="i", ticket="i", receive="i")
WORK = Table(3, ticket="i", items="i", start="q", fetched="q", collated="q", sending="q", sent="q", size="q")
WEIGHTS = Table(4, time="q", source="I", kind="B", stack="I", landing="I", nanoseconds="q")
USAGE = Table(5, time="q", memory="q", peak="q", cpu="q", read="q", storage_read="q", processes="i")
MACHINE = Table(6, time="q", busy="q", periods="q", throttled="q", shared_used="q", shared_size="q")
# What a node has gained since its last row. `least` and `most` are of the elements timed since then.
FLOW = Table(
    8, time="q", node="I", elements="q", timed="q", nanoseconds="q", least="q", most="q", busy="q", waiting="q",
    sized="q", bytes="q",
)  # fmt: skip
DEVICE = Table(9, time="q", source="I", kind="B", nanoseconds="q", bytes="q")
GPU = Table(10, time="q", gpu="I", utilisation="i", memory="q")

TABLES = (CALLS, WORK, WEIGHTS, USAGE, MACHINE, FLOW, DEVICE, GPU)
