"""Load a trace into SQLite, with the few tables of Perfetto's that the tests query.

The same tests run against this and, marked slow, against Perfetto itself, which keeps the two in agreement.
"""

import json
import sqlite3
from collections import defaultdict

SCHEMA = """
create table process (upid, pid, name);
create table thread (tid, upid, name);
create table spans (id, process, pid, track, name, args, start, stop, parent, epoch, batch);
create table flow (slice_out, slice_in);
create table track (id, name);
create table counter (track_id, ts, value);
"""


def load_trace(events):
    """Return a function that runs SQL on the events. Fail where Perfetto would drop a slice or an arrow."""
    database = sqlite3.connect(":memory:")
    database.executescript(SCHEMA)
    database.create_function("extract_arg", 2, lambda args, key: json.loads(args).get(key.removeprefix("args.")))

    def insert(table, *values):
        database.execute(f"insert into {table} values ({', '.join('?' * len(values))})", values)

    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    threads = {event["tid"]: event for event in events if event["name"] == "thread_name"}
    for pid, name in processes.items():
        insert("process", pid, pid, name)
    for tid, event in threads.items():
        insert("thread", tid, event["pid"], event["args"]["name"])
    for number, event in enumerate(event for event in events if event["ph"] == "C"):
        ((unit, value),) = event["args"].items()
        insert("track", number, f"{event['name']} {unit}")
        insert("counter", number, event["ts"] * 1000, value)

    open_slices, arrow_starts = defaultdict(list), {}
    slices = sorted((event for event in events if event["ph"] in "Xi"), key=lambda event: (event["ts"], -event["dur"]))
    for number, event in enumerate(slices):
        start, stop, args, stack = event["ts"], event["ts"] + event["dur"], event["args"], open_slices[event["tid"]]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= start:
            stack.pop()
        parent = stack[-1] if stack else None
        assert parent is None or stop <= parent["ts"] + parent["dur"], f"{event} overlaps {parent}"
        stack.append(event)
        place = processes[event["pid"]], event["pid"], threads[event["tid"]]["args"]["name"]
        details = parent and parent["name"], args.get("epoch"), args.get("batch")
        insert("spans", number, *place, event["name"], json.dumps(args), start / 1000, stop / 1000, *details)
        if event.get("flow_out"):
            arrow_starts[event["bind_id"]] = number
        elif event.get("flow_in"):
            insert("flow", arrow_starts.pop(event["bind_id"]), number)
    assert not arrow_starts, "some arrows have no end"
    return lambda sql: database.execute(sql).fetchall()
