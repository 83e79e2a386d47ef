"""What a trace costs to write and for Perfetto to load, beside a plain `json.dumps` of every slice."""

import json
import os
import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace

import numpy as np
from common import ROOT, print_table

from unstall.report import trace

sys.path.insert(0, str(ROOT / "tests" / "report"))
from planted_trace import FILE_CALL, file_calls, long_run
from trace_processor import TraceProcessor

STALLS = 100


def planted(batches):
    """Build a run with four workers, and a file call for each batch."""
    run = long_run(batches, np.random.default_rng(1).choice(batches, STALLS, replace=False))
    logs = []
    for worker in run.streams[1:]:
        calls = np.zeros(len(worker.work), FILE_CALL)
        calls["start"], calls["end"] = worker.work["start"] + 1000, worker.work["fetched"] - 1000
        calls["thread"], calls["operation"], calls["size"] = worker.process.pid, 3, 4096
        logs.append(replace(file_calls(worker.process.pid, [], paths={0: "/data/shard-0001.h5"}), calls=calls))
    return replace(run, io=tuple(logs))


def plain(run, file):
    """Write six slices a batch, with no details, arrows or counters."""
    pairs = [(s.calls, "start", "end") for s in run.ss] * 2 + [(log.calls, "start", "end") for log in run.io]
    pairs += [(stream.work, "start", end) for stream in run.streams for end in ("fetched", "collated", "sent")]
    for rows, *columns in pairs:
        for start, end in rows[columns].tolist():
            event = {"ph": "X", "name": "wait", "pid": 1, "tid": 1, "ts": start / 1e3, "dur": (end - start) / 1e3}
            file.write(json.dumps(event) + ",\n")


def cost(write, run, path):
    start = time.process_time()
    with open(path, "w", encoding="utf-8") as file:
        write(run, file)
    return f"{time.process_time() - start:.1f} s, {os.path.getsize(path) / 1e6:.0f} MB"


def peak(run):
    tracemalloc.start()
    with open(os.devnull, "w", encoding="utf-8") as file:
        trace.write(run, file)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{most / 1e6:.0f} MB"


def loading(path):
    processor, start = TraceProcessor(), time.perf_counter()
    processor.load(path)
    seconds = time.perf_counter() - start
    assert processor.problems() == []
    ((stalls,),) = processor.query("select count(*) from flow join slice on slice.id = slice_out where dur > 49e6")
    processor.close()
    return f"{seconds:.0f} s", f"{stalls} of {STALLS}"


if __name__ == "__main__":
    rows = []
    for batches in (10_000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            run, path = planted(batches), os.path.join(folder, "trace.json")
            floor = cost(plain, run, path)
            rows.append([f"{batches:,}", cost(trace.write, run, path), peak(run), *loading(path), floor])
    print_table(["batches", "trace", "memory beside the run", "Perfetto loads it in", "stalls", "json.dumps"], rows)
