"""The trace export. Each test reads it through SQLite and, marked slow, through Perfetto's own trace processor."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from planted_trace import MS, build_run, call, fetch, file_calls, loader, long_run, stream
from support import TESTS, profile, write
from trace_database import load_trace
from trace_processor import NODE, TraceProcessor

from unstall.analysis.timeline import trace_layout
from unstall.report import trace
from unstall.runfile.codes import CallFlag, CallKind, TimeKind
from unstall.runfile.events import EMULATED, Frame, GpuCard, Operation, SourceLink, WorkerLaunch
from unstall.runfile.reader import read_run

NEEDS_PERFETTO = [pytest.mark.slow, pytest.mark.skipif(NODE is None, reason="Perfetto needs Node.js on PATH")]

SPANS = """
create perfetto view spans as
select slice.id, process.name as process, process.pid, thread.name as track, slice.name, slice.arg_set_id as args,
       slice.ts / 1e6 as start, (slice.ts + slice.dur) / 1e6 as stop, parent.name as parent,
       extract_arg(slice.arg_set_id, 'args.epoch') as epoch, extract_arg(slice.arg_set_id, 'args.batch') as batch
from slice join thread_track on slice.track_id = thread_track.id join thread using (utid) join process using (upid)
left join slice parent on parent.id = slice.parent_id
"""
ARROWS = "from flow join spans a on a.id = slice_out join spans b on b.id = slice_in order by b.pid, b.start"
BACKGROUND = CallFlag.OFF_MAIN | CallFlag.PROBED | CallFlag.MAIN_RAN


def trace_bytes(run):
    trace.write(run, text := io.StringIO())
    return text.getvalue().encode()


@pytest.fixture(scope="module", params=["sqlite", pytest.param("perfetto", marks=NEEDS_PERFETTO)])
def load(request, tmp_path_factory):
    """Return a function that loads a run's trace, checks that no slice is lost, and gives a function that runs SQL."""
    if request.param == "sqlite":
        yield lambda run: load_trace(json.loads(trace_bytes(run))["traceEvents"])
        return
    processor = TraceProcessor("--liftoff-only")  # Small traces do not repay the optimising compiler.
    path = tmp_path_factory.mktemp("trace") / "trace.json"

    def load_into_perfetto(run):
        path.write_bytes(trace_bytes(run))
        processor.load(path)
        assert processor.problems() == []
        processor.query(SPANS)
        written = sum(event["ph"] in "Xi" for event in json.loads(path.read_bytes())["traceEvents"])
        assert processor.query("select count(*) from spans") == [(written,)]
        return processor.query

    yield load_into_perfetto
    processor.close()


def arrows(sql):
    """Return the pid and start of each arrow's first slice, and the name and start of its second."""
    return sql(f"select a.pid, a.start, b.name, b.start {ARROWS}")


def notes(sql):
    return dict(sql("select name, extract_arg(args, 'args.note') from spans where process = 'about this trace'"))


def counters(sql):
    points = {}
    for name, *point in sql("select name, ts / 1e6, value from counter join track on track.id = track_id order by ts"):
        points.setdefault(name, []).append(tuple(point))
    return points


def two_epochs(rank=0, **place):
    calls = [
        call(0, 2, CallKind.OPENED),
        call(2, 10, ticket=0),
        call(15, 16, ticket=1),
        call(20, 21, CallKind.EXHAUSTED),
    ]
    calls += [
        call(30, 32, CallKind.OPENED, epoch=2),
        call(32, 40, epoch=2, ticket=0),
        call(40, 41, CallKind.FREED, epoch=2),
    ]
    calls += [call(45, 46, epoch=2, ticket=1), call(50, 51, CallKind.EXHAUSTED, epoch=2)]
    sources, launches = (
        loader(rank=rank, num_workers=2, persistent_workers=True),
        (WorkerLaunch(1, 0, MS), WorkerLaunch(1, MS, 2 * MS)),
    )
    trainer = stream(sources=sources, calls=calls, launches=launches, **place)
    second = stream(trainer=trainer, pid=101, worker=1, work=[fetch(3, 8, 1), fetch(33, 38, 1)])
    return trainer, second, stream(trainer=trainer, pid=102, worker=0, work=[fetch(2, 7, 0), fetch(31, 36, 0)])


def test_tracks_slices_and_arrows(load):
    trainer, *workers = two_epochs()
    weights = [(19 * MS, 0, TimeKind.COLLECTING, 0, 0, 6 * MS), (25 * MS, 1, TimeKind.STUCK, 7, 0, 0)]
    stacks = {7: (Frame("fetch", "train", "/p/train.py", "train.py", 12, "user"),)}
    sql = load(build_run(*workers, replace(trainer, weights=stream(weights=weights).weights, stacks=stacks)))
    assert sql(
        "select process.name, thread.name from thread join process using (upid) where thread.name != '' order by tid"
    ) == [
        ("about this trace", "start"),
        *(("rank 0 trainer", name) for name in ("main thread: Images (train)", "epochs: Images (train)")),
        *(("rank 0 trainer", name) for name in ("worker launches", "garbage collector", "stuck threads")),
        *((f"rank 0 worker {n} of Images (train)", name) for n in (0, 1) for name in ("main thread", "sending thread")),
    ]
    assert sql("select name, start, stop, parent from spans where track glob 'main thread:*' and start >= 30") == [
        ("iter()", 30, 32, None), ("wait", 32, 40, None), ("step", 40, 45, None),
        ("free the batch before", 40, 41, "step"), ("wait", 45, 46, None), ("step", 46, 50, None),
        ("end of epoch", 50, 51, None),
    ]  # fmt: skip
    assert sql("select name, start, stop from spans where pid = 100 and track not glob 'main*' order by 1, 2") == [
        ("epoch", 0, 21), ("epoch", 30, 51), ("garbage collection", 13, 19), ("launch", 0, 1), ("launch", 1, 2),
        ("stuck", 25, 25),
    ]  # fmt: skip
    assert sql("select extract_arg(args, 'args.stack') from spans where name = 'stuck'") == [("fetch (train.py:12)",)]
    assert sql("select name, start, stop, parent from spans where pid = 102 and start < 30") == [
        ("fetch", 2, 7, None), ("collate", 6.5, 7, "fetch"), ("hand-off", 7, 7.25, None),
    ]  # fmt: skip
    assert arrows(sql) == [(102, 2, "step", 10), (101, 3, "step", 16), (102, 31, "step", 40), (101, 33, "step", 46)]


def test_hosts_share_a_clock_and_keep_equal_pids_apart(load):
    late, *workers = two_epochs(rank=1, host="b", offset=1_700_000_005_000)
    drifted = [
        replace(recorded, process=replace(recorded.process, unix_offset=recorded.process.unix_offset + 9 * MS))
        for recorded in workers
    ]
    logs = [file_calls(102, [("read", 3, 4, 0, 0, 8, 102)], host="b")]
    sql = load(build_run(late, *drifted, *two_epochs(offset=1_700_000_000_000), io=logs))
    assert sql(f"select a.process, a.start, b.process, b.start {ARROWS}")[::4] == [
        ("rank 0 worker 0 of Images (train) on a", 2, "rank 0 trainer on a", 10),
        ("rank 1 worker 0 of Images (train) on b (pid 102)", 5002, "rank 1 trainer on b (pid 100)", 5010),
    ]
    assert sql("select start, parent from spans where name = 'read'") == [(5003, "fetch")]
    assert "2023-11-14T22:13:20" in notes(sql)["start"]


@pytest.mark.parametrize(
    ("second_epoch", "timed", "is_killed", "expected"),
    [
        ([fetch(25, 28, 0), fetch(31, 33, 1)], True, False, [(101, 25, "step", 30), (101, 31, "step", 35)]),
        ([fetch(25, 28, 0)], False, False, [(101, 25, "step", 30)]),
        ([], True, True, []),
    ],
    ids=["timed", "not timed", "lost in a kill"],
)
def test_what_a_broken_epoch_left_in_a_worker_gets_no_arrow(load, second_epoch, timed, is_killed, expected):
    calls = [call(0, 1, CallKind.OPENED), call(1, 10, ticket=0), call(20, 24, CallKind.OPENED, epoch=2)]
    calls += [call(24, 30, epoch=2, ticket=0), call(31, 35, epoch=2, ticket=1, timed=timed)]
    trainer = stream(sources=loader(num_workers=1, persistent_workers=True), calls=calls)
    worker = stream(trainer=trainer, pid=101, worker=0, work=[fetch(1, 9, 0), fetch(21, 23, 1), *second_epoch])
    sql = load(build_run(trainer, replace(worker, end=None) if is_killed else worker))
    assert arrows(sql) == [(101, 1, "step", 10), *expected]
    assert ("arrows are missing" in notes(sql)) == (len(expected) < 2)


def test_batches_out_of_order_and_loaders_of_one_line(load):
    calls = [call(0, 1, CallKind.OPENED), call(1, 2, CallKind.OPENED, epoch=2, source=2), call(2, 6, ticket=1)]
    calls += [
        call(6, 7, epoch=2, source=2, ticket=0),
        call(10, 14, ticket=0),
        call(14.5, 15, CallKind.FAILED, epoch=2, source=2),
    ]
    trainer = stream(sources=loader(in_order=False) | loader(id=2, in_order=False), calls=calls)
    rows = {101: (1, fetch(2, 12, 0)), 102: (1, fetch(3, 5, 1)), 103: (2, fetch(4, 5, 0))}
    sql = load(
        build_run(trainer, *(stream(trainer=trainer, pid=pid, source=s, work=[row]) for pid, (s, row) in rows.items()))
    )
    assert arrows(sql) == [(102, 3, "step", 6), (103, 4, "step", 7), (101, 2, "step", 14)]
    assert sql("select count(distinct track), count(parent) from spans where pid = 100 and track glob 'main*'") == [
        (2, 0)
    ]


def test_a_loader_that_is_built_anew_without_workers_misses_no_arrow(load):
    calls = [call(0, 5, ticket=0), call(6, 9, epoch=2, source=2)]
    trainer = stream(sources=loader(num_workers=1) | loader(id=2, num_workers=0), calls=calls)
    sql = load(build_run(trainer, stream(trainer=trainer, pid=101, work=[fetch(1, 4, 0)])))
    assert arrows(sql) == [(101, 1, "step", 5)] and list(notes(sql)) == ["start"]


def test_a_wrapper_that_reads_ahead_gets_its_arrows_where_it_received_them(load):
    calls = [call(0, 1, CallKind.OPENED), call(1, 10, ticket=1), call(12, 14, ticket=2), call(16, 17, ticket=2)]
    trainer = stream(sources=loader("Ahead") | loader(id=2, num_workers=1), links=(SourceLink(2, 1),), calls=calls)
    sql = load(
        build_run(trainer, stream(trainer=trainer, pid=101, work=[fetch(1, 4, 0), fetch(5, 8, 1), fetch(9, 13, 2)]))
    )
    assert arrows(sql) == [(101, 5, "received", 10), (101, 9, "received", 14)]


@pytest.mark.parametrize(
    ("key", "after", "skipped", "expected"),
    [(EMULATED, "", 0, [101, 102, 101, 102]), (EMULATED, "", 1, [101, 101]), ("grain", "map", 0, [101, 102, 101, 102]),
     ("grain", "map", 1, []), ("grain", "window_shuffle", 0, [])],
)  # fmt: skip
def test_workers_without_tickets_get_arrows_only_where_the_order_is_certain(load, key, after, skipped, expected):
    calls = [call(0, 1, CallKind.OPENED), *(call(10 + n, 10.5 + n) for n in range(4)), call(14, 15, CallKind.EXHAUSTED)]
    nodes = {1: Operation(1, 1, ("a",), after), 2: Operation(2, 1, ("a", "0"), "mp_prefetch")}
    trainer = stream(sources=loader(key=key, num_workers=2), calls=calls, operations=nodes)
    rows = [fetch(1, 4), fetch(5, 8)]
    workers = [stream(trainer=trainer, pid=101 + n, worker=n, work=rows[skipped * n :]) for n in (0, 1)]
    truth = [(101, 1, "step", 10.5), (102, 1, "step", 11.5), (101, 5, "step", 12.5), (102, 5, "step", 13.5)]
    assert arrows(load(build_run(trainer, *workers))) == [arrow for arrow in truth if arrow[0] in expected]


@pytest.mark.parametrize("has_worker", [False, True])
def test_a_background_thread_passes_its_batches_to_the_trainer(load, has_worker):
    calls = [call(1, 5, ticket=0, flags=BACKGROUND), call(6, 9, ticket=1, flags=BACKGROUND)]
    calls += [
        call(a, b, CallKind.RELAYED, epoch=0) for a, b in ((0, 5.5), (20, 21), (30, 31))
    ]  # the last is an end marker
    trainer = stream(sources=loader(), calls=calls)
    workers = [stream(trainer=trainer, pid=101, work=[fetch(2, 4, 0), fetch(7, 8, 1)])] * has_worker
    sql = load(build_run(trainer, *workers))
    assert arrows(sql) == [(100 + has_worker, start + has_worker, "step", end) for start, end in ((1, 5.5), (6, 21))]
    assert sql("select track, name, start, stop from spans where pid = 100 and batch = 1 order by start") == [
        ("background thread: Images (train)", "fetch", 6, 9),
        ("main thread: Images (train)", "wait", 20, 21),
        ("main thread: Images (train)", "step", 21, 30),
    ]
    assert sql("select name from spans where start >= 30") == [("end of epoch",)]


def test_counters(load):
    starts = [*range(0, 160, 10), *range(160, 320, 20)]  # 4 samples every 10 ms, and then every 20 ms
    calls = [call(start, start + (1 if start < 160 else 15)) for start in starts] + [call(320, 320, CallKind.EXHAUSTED)]
    usage = [
        (0, -1, -1, 0, 0, -1, 1),
        (100 * MS, 5000, 0, 150 * MS, 300, -1, 1),
        (200 * MS, 7000, 0, 200 * MS, 300, -1, 1),
    ]
    system = stream("system", usage=usage, gpu=[(100 * MS, 1, 80, -1)], cards={1: GpuCard(1, "H100")})
    points = counters(load(build_run(stream(sources=loader(), calls=calls), system)))
    rates, waits = points.pop("Images (train) samples/s"), points.pop("Images (train) wait %")
    assert (rates[0], rates[-2][1], rates[-1], waits[0], waits[-2][1]) == ((0, 400), 200, (320, 0), (0, 10), 75)
    assert points == {
        "memory bytes": [(100, 5000), (200, 7000)],
        "CPU cores": [(0, 1.5), (100, 0.5)],
        "reads bytes/s": [(0, 3000), (100, 0)],
        "GPU 1 utilisation %": [(100, 80)],
    }


def test_file_calls_and_names(load):
    name, path = 'a "b" \\ <i>%s{0}\n数😀', "/d/\udcff],}.h5"
    calls = [
        call(0, 4),
        call(10, 12, epoch=2, source=2),
        call(14, 15, CallKind.EXHAUSTED, epoch=2, source=2),
        call(20, 21),
    ]
    trainer = stream(sources=loader(name) | loader("Held out", 2, role="eval"), calls=calls)
    worker = stream(trainer=trainer, pid=101, worker=0, work=[fetch(1, 11, 0)])
    rows = [("open", 0.25, 0.5, 9, -1, -2, 101), ("pread", 2, 3, 1, 4096, 512, 101), ("read", 2.5, 4, 1, 0, 8, 777)]
    logs = [
        file_calls(101, [*rows, ("fsync", 9, 12, 1, -1, 0, 101)]),
        file_calls(100, [("fread", 10.5, 11, 1, 0, 1, 100), ("write", 5, 6, 1, 0, 1, 100)], paths={1: path}),
        file_calls(300, [("stat", 7, 8, 1, -1, 0, 300)], is_cut_short=True),
        file_calls(301, []),
    ]
    sql = load(build_run(trainer, worker, io=logs))
    assert sql(
        "select name, pid, track, parent from spans where extract_arg(args, 'args.size') >= 0 order by start"
    ) == [
        ("pread", 101, "main thread", "fetch"),
        ("read", 101, "thread 777", None),
        ("write", 100, f"main thread: {name} (train)", "step"),
        ("stat", 300, "main thread", None),
        ("fsync", 101, "main thread, overlapping 1", None),
        ("fread", 100, "main thread: Held out (eval)", "wait"),
    ]
    details = ", ".join(f"extract_arg(args, 'args.{key}')" for key in ("file", "offset", "size", "error"))
    assert sql(f"select {details} from spans where name in ('open', 'pread')") == [
        (None, None, None, "ENOENT"),
        ("/d/?],}.h5", 4096, 512, None),
    ]
    assert "file calls end early" in notes(sql)


@pytest.mark.parametrize("seed", range(4))
def test_no_slice_is_dropped_however_they_overlap(load, seed):
    drawn = np.random.default_rng(seed).integers(0, (20_000, 3000, 4), (60, 3)).tolist()
    spans = [(start / MS, (start + length) / MS, epoch) for start, length, epoch in sorted(drawn)]
    trainer = stream(sources=loader(), calls=[call(start, end, epoch=epoch) for start, end, epoch in spans if epoch])
    log = file_calls(100, [("read", start, end, 0, 0, 1, 100) for start, end, epoch in spans if not epoch])
    sql = load(build_run(trainer, io=[log]))
    assert sql("select count(*) from spans where name in ('wait', 'read')") == [(len(spans),)]


def test_past_the_limit_the_stalls_are_kept_and_the_rest_adds_up(load, monkeypatch):
    monkeypatch.setattr(trace_layout, "MAX_CALLS", 200)
    monkeypatch.setattr(trace_layout, "MAX_FILE_CALLS", 50)
    stalls = [777, 778, 5003, 19_999]
    run = long_run(20_000, stalls)
    reads = file_calls(300, [("read", n, n + (0.9 if n == 700 else 0.1), 0, n, 1, 300) for n in range(1000)])
    sql = load(replace(run, io=(reads,)))
    assert sql("select batch from spans where name = 'wait' and stop - start > 49") == [(n,) for n in stalls]
    joined = sql(f"select a.pid - 200, a.stop, b.batch, b.start {ARROWS}")
    assert len(joined) == 200 and {batch for _, _, batch, _ in joined} >= set(stalls)
    assert all(worker == batch % 4 and 0 < step - fetched < 0.1 for worker, fetched, batch, step in joined)
    totals = "select sum(extract_arg(args, 'args.{}')) from spans where name = 'merged {}'"
    assert sql(totals.format("batches", "batches")) == sql(totals.format("batches", "fetches")) == [(19_800,)]
    ((merged,),) = sql(totals.format("wait_seconds", "batches"))
    ((shown,),) = sql("select sum(stop - start) / 1e3 from spans where name = 'wait'")
    calls = run.streams[0].calls
    assert merged + shown == pytest.approx(np.sum(calls["end"] - calls["start"]) / 1e9, rel=1e-4)
    assert sql("select count(*), sum(start = 700) from spans where name = 'read'") == [(50, 1)]
    assert "19,800" in notes(sql)["batches were merged"] and "950" in notes(sql)["file calls were left out"]


@pytest.mark.parametrize("calls", [None, [], [call(0, 5, CallKind.OPENED)], [call(0, 5, samples=-1)]], ids=range(4))
def test_empty_and_cut_off_runs(load, calls):
    trainer = stream(sources=loader(num_workers=1), calls=calls or [], end=None)
    worker = stream(trainer=trainer, pid=101, worker=0, work=[fetch(1, 2, 0)])
    sql = load(build_run() if calls is None else build_run(trainer, worker, stream("system")))
    assert "killed" in notes(sql)["cut off"]
    assert sql("select count(*) from spans where name = 'fetch'") == [(calls is not None,)]
    assert not any("samples/s" in name for name in counters(sql))


TORCH = """
import json, os, time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.04 if index % 6 == 0 else 0.004)
        return os.getpid(), time.monotonic_ns()

class Fresh(Slow): pass
class Kept(Slow): pass
class Unordered(Slow): pass

truth = []
for kind, settings in ((Fresh, {}), (Kept, {"persistent_workers": True}), (Unordered, {"in_order": False})):
    loader = torch.utils.data.DataLoader(kind(), batch_size=2, num_workers=2, **settings)
    for epoch in (1, 2):
        for batch, (pids, times) in enumerate(loader):
            truth.append([kind.__name__, epoch, batch, int(pids[0]), int(times[0])])
            if epoch == 1 and batch == 1:
                break
    del loader
print(json.dumps(truth))
"""


@pytest.mark.parametrize("load", [pytest.param("perfetto", marks=NEEDS_PERFETTO)], indirect=True)
def test_a_real_torch_run(load, tmp_path):
    outcome = profile(tmp_path / "run", write(tmp_path / "train.py", TORCH))
    run = read_run(outcome.folder)
    sql = load(run)
    ((first_step,),) = sql("select min(start) from spans where name = 'step'")
    calls = next(recorded.calls for recorded in run.streams if len(recorded.calls))
    shift = first_step - calls["end"][calls["kind"] == CallKind.BATCH].min() / MS
    joined = sql(f"select b.track, b.name, b.epoch, b.batch, a.pid, a.start, a.stop {ARROWS}")
    assert len(joined) == len(outcome.printed) == 24
    for (track, name, *place, start, stop), (loader_name, *truth, time) in zip(joined, outcome.printed, strict=True):
        assert track.startswith(f"main thread: {loader_name}") and (name, place) == ("step", truth)
        assert start < time / MS + shift < stop
    assert sql("select count(*) from spans where name = 'launch'") == [(10,)]
    assert {"memory bytes", "CPU cores"} <= counters(sql).keys()


@pytest.mark.parametrize(
    ("folder", "loader_name", "batches"), [("format-1", "Rows (train)", 12), ("emulation-1", "small train (train)", 8)]
)
def test_each_batch_of_a_stored_run_has_its_arrow(load, folder, loader_name, batches):
    sql = load(read_run(TESTS / "fixtures" / folder))
    joined = sql(f"select a.process, b.name, b.epoch, b.batch {ARROWS}")
    worker = f"rank 0 worker 0 of {loader_name}"
    assert [row for row in joined if worker in row] == [
        (worker, "step", epoch, batch) for epoch in (1, 2) for batch in range(batches)
    ]
