"""Planted file calls go to the right stage, kind of file and finding."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from synthetic import MS, TRAINS, Synthetic

import unstall
from unstall.analysis.summary import analyse
from unstall.runfile.codes import OPERATIONS
from unstall.runfile.reader import read_run
from unstall.runfile.run import CallerFrame, IoLog


class PlantedCall(NamedTuple):
    function: str
    path: str
    operation: str
    start_ms: float
    thread: int = 0


def report_on_calls(folder, calls, sampled=()):
    """Return the report on 50 batches that each take 10 ms in `load` and make these calls."""
    calls = list(map(PlantedCall._make, calls))
    synthetic = Synthetic(folder)
    source = synthetic.source(num_workers=0)
    files = {"glances": 0, "passing": 0, "reopened": 0, "reopened_files": 0, "name": None, "bytes": 0}
    synthetic.epoch(source, [10] * 50, step=1, flags=TRAINS, after={1: lambda: synthetic.look(source, files=files)})
    synthetic.spend(source, "load", cpu=500)
    for function, line in sampled:
        id_, place = next(synthetic.ids), {"module": "train", "file": "/p/train.py", "short_file": "train.py"}
        synthetic.writer.event("frame", id=id_, at={**place, "function": function, "line": line, "origin": "user"})
        synthetic.writer.event("stack", id=id_, frames=[id_])
    run = read_run(synthetic.close())
    process, paths = run.streams[0].process, sorted({call.path for call in calls})
    rows = [
        (start, start + 10_000, paths.index(path), 0, 4096 * (name == "read"), thread or process.pid, number)
        for batch in range(50)
        for _, path, name, start_ms, thread in calls
        for start, number in [(round((11 * batch + start_ms) * MS), OPERATIONS.index(name) + 1)]
    ]
    columns = [(name, "i8") for name in ("start", "end", "file", "offset", "size", "thread", "operation")]
    stacks = [(CallerFrame("/p/train.py", 7, call.function),) if call.function else () for call in calls * 50]
    log = IoLog(
        process.host, process.pid, np.array(rows, columns), dict(enumerate(paths)), dict(enumerate(stacks)), False
    )
    return analyse(replace(run, io=(log,)))


def open_read_close(function, path, first, last):
    return [
        (function, path, name, start_ms, 0)
        for name, start_ms in (("open", first), ("read", first + 0.02), ("close", last))
    ]


def test_reopening_is_counted_for_the_stage_that_is_blamed(tmp_path):
    others = [*open_read_close("label", "/d/b.txt", 0.1, 0.2), *open_read_close("label", "/d/b.txt", 0.3, 0.4)]
    report = report_on_calls(tmp_path, [*others, *open_read_close("load", "/d/a.h5", 1, 9)])
    assert [f.message for f in report.findings if f.code == "reopened-files"] == ["load opens a.h5 50 times."]
    assert {kind.name for kind in report.io.kinds} == {"/d/a.h5", "/d/b.txt"}


def test_time_with_no_file_open_is_not_blamed_on_reopening(tmp_path):
    codes = [finding.code for finding in report_on_calls(tmp_path, open_read_close("load", "/d/a.h5", 1, 1.1)).findings]
    assert "slow-stage" in codes and "reopened-files" not in codes


def test_a_thread_is_native_only_if_it_never_shows_a_frame(tmp_path):
    report = report_on_calls(
        tmp_path, [("load", "/d/a", "read", 1, 7), ("", "/d/a", "read", 2, 7), ("", "/d/b", "read", 3, 8)]
    )
    reads = {stage.name: stage.operations["read"] for stage in report.loaders[0].io.stages}
    assert reads == {"load": 100, "threads of native code": 50}


def test_a_call_goes_to_the_nearest_of_the_methods_with_its_name(tmp_path):
    sampled = [("Near.fetch", 8), *((f"Far{line}.fetch", line) for line in range(20, 60))]
    report = report_on_calls(tmp_path, open_read_close("fetch", "/d/a", 1, 2), sampled)
    assert [stage.name for stage in report.loaders[0].io.stages] == ["Near.fetch"]


def test_the_tables_sum_up_what_has_no_row_and_leave_out_trifles(tmp_path):
    calls = [(f"f{number}", f"/d/{number}.x{number}", "read", number, 0) for number in range(7)]
    shown = unstall.render(report_on_calls(tmp_path, [*calls, ("realpath", "/usr", "stat", 8, 0)] * 2), "text")
    assert len(re.findall(r"2 others +2 ms +819 kB", shown)) == 2 and "realpath" not in shown


def test_a_source_is_not_said_to_be_uncalled_if_the_record_is_cut_off(tmp_path):
    run = Synthetic(tmp_path, sources=("get_batch",))
    run.writer.flush()
    assert "no call of get_batch is on record" in unstall.load(tmp_path).reason
