"""The figures of the file calls that `--io` recorded, and which loader and stage each call belongs to."""

from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import pytest
from built_runs import MS, BuiltRun, frame, one_trainer
from pytest import approx

from unstall.analysis.loaders.file_calls import add_file_calls
from unstall.analysis.loaders.profile import ReopenedFiles
from unstall.analysis.result import Io
from unstall.runfile.codes import operation_codes
from unstall.runfile.events import BatchStructure
from unstall.runfile.run import CallerFrame, IoLog

COLUMNS = [(name, "q") for name in ("start", "end", "file", "offset", "size", "thread", "operation")]
NO_IO = Io(read_bytes=None, storage_read_bytes=None)


class Call(NamedTuple):
    operation: str
    path: str
    size: int = 0
    offset: int = -1
    start: int | None = None
    milliseconds: int = 1
    thread: int | None = None
    stack: list | None = None


def add_log(run, calls, pid=1, is_cut_short=False):
    """Add the file calls of a process. Unless they say otherwise they are 2 ms apart, on the main thread."""
    file_ids = {path: number for number, path in enumerate(dict.fromkeys(call.path for call in calls), 100 * pid)}
    rows, stacks = [], {}
    for position, call in enumerate(calls):
        start = 2 * position if call.start is None else call.start
        [operation] = operation_codes(call.operation)
        times = start * MS, (start + call.milliseconds) * MS
        rows.append((*times, file_ids[call.path], call.offset, call.size, call.thread or pid, operation))
        if call.stack is not None:
            stacks[position] = tuple(CallerFrame(*caller) for caller in call.stack)
    paths = {number: path for path, number in file_ids.items()}
    run.fields["io"] = (
        *run.fields.get("io", ()),
        IoLog("a", pid, np.array(rows, COLUMNS), paths, stacks, is_cut_short),
    )


def run_io(calls):
    run = BuiltRun()
    add_log(run, calls)
    return run.report().io


def worker_profile(calls):
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(num_workers=1), [10] * 10, 0)
    worker = run.worker(trainer, pid=2)
    worker.spend(frame("Images.load", line=10), cpu=5)
    worker.spend(frame("Labels.load", line=50), cpu=5)
    worker.snapshot(batch=BatchStructure(samples=2, bytes=30, wide_bytes=0, tensors=1))
    worker.snapshot(batch=BatchStructure(samples=2, bytes=8, wide_bytes=0, tensors=1, opaque=True))
    add_log(run, [Call("read", "/elsewhere", 9999)], pid=77)
    add_log(run, calls, pid=2)
    _, [profile] = add_file_calls(run.build(), NO_IO, [run.profile()])
    return profile


def test_the_figures_of_all_calls():
    reads = [(100, 0, 1), (300, 100, 2), (50, 900, 3), (20, -1, 4), (0, 950, 5), (-5, 950, 6)]
    calls = [Call("open", "/d/a"), *(Call("read", "/d/a", size, offset, milliseconds=ms) for size, offset, ms in reads)]
    calls += [Call("write", "/d//b", 7), Call("write", "/d/./b", -28), Call("mmap", "/d/a", 4096)]
    figures = run_io(calls).calls
    assert (figures.files, figures.operations) == (2, {"open": 1, "read": 6, "write": 2, "mmap": 1})
    assert (figures.read_bytes, figures.written_bytes, figures.mapped_bytes) == (470, 7, 4096)
    assert (figures.seconds, figures.sequential_fraction) == approx((0.025, 2 / 3))
    assert (astuple(figures.request_bytes), astuple(figures.latency)) == (
        (50, 300, 300, 300),
        (0.002, 0.004, 0.004, 0.004),
    )


def test_reads_are_sequential_within_each_file_and_from_the_start_after_an_opening():
    calls = [Call("read", path, 10, offset) for offset in (0, 10) for path in ("/a", "/b")]
    assert run_io([*calls, Call("open", "/a"), Call("read", "/a", 10, 0)]).calls.sequential_fraction == 1


@pytest.mark.parametrize(
    ("paths", "patterns"),
    [
        (["/d/a.jpg", "/d/b.jpg", "/d/list.csv"], ["/d/*.jpg", "/d/list.csv"]),
        ([f"/d/{folder}/x.jpg" for folder in "abcde"], ["/d/*/*.jpg"]),
        (
            [f"/d/{folder}/{name}.jpg" for folder in "abcd" for name in "xy"],
            [f"/d/{folder}/*.jpg" for folder in "abcd"],
        ),
        (["/d/t.rec-00", "/d/t.rec-01", "/d/.hidden", "/d/a.averylongending"], ["/d/*"]),
    ],
)
def test_files_are_grouped_into_patterns(paths, patterns):
    assert [kind.name for kind in run_io([Call("stat", path) for path in paths]).kinds] == patterns


def test_files_are_listed_slowest_first():
    calls = [Call("stat", path, milliseconds=ms) for path, ms in [("/a", 0), ("/b", 2), ("/c", 3), ("/b", 2)]]
    assert [(file.name, file.seconds) for file in run_io(calls).files] == [("/b", 0.004), ("/c", 0.003), ("/a", 0)]


def test_a_trainers_calls_belong_to_the_loader_while_it_loads_or_on_other_threads_in_its_epochs():
    run, trainer = one_trainer()
    trainer.now = 100
    trainer.epoch(trainer.source(), [10] * 2, 90)
    placed = [(50, None), (105, None), (150, None), (205, None), (50, 9), (150, 9), (350, 9)]
    add_log(run, [Call("read", "/a", 2**n, start=start, thread=thread) for n, (start, thread) in enumerate(placed)])
    add_log(run, [Call("read", "/a", 1000, start=105)], pid=77)
    assert run.report().loaders[0].io.read_bytes == 2 + 8 + 32


def test_a_call_without_a_stack_goes_with_the_nearest_like_it():
    in_images, in_labels = ([("/lib/python3/io.py", 1, "read"), ("/p/train.py", line, "load")] for line in (12, 48))
    calls = [
        Call("read", "/d/a.jpg", 1),
        Call("read", "/d/a.jpg", 2, stack=in_images),
        Call("read", "/d/a.jpg", 4),
        Call("read", "/d/a.jpg", 8, stack=in_labels),
        Call("read", "/d/a.jpg", 16),
        Call("pread", "/d/b.jpg", 32),
        Call("read", "/e/quick.csv", 64, stack=[("/p/train.py", 3, "<listcomp>"), ("/p/train.py", 3, "look_up")]),
        Call("read", "/f/native", 128, thread=9, stack=[]),
        Call("read", "/g/unseen", 256, stack=[]),
        Call("read", "/h/library", 512, stack=in_images[:1]),
    ]
    io = worker_profile(calls).loader.io
    assert {(stage.name, stage.location): stage.read_bytes for stage in io.stages} == {
        ("Images.load", "train.py:10"): 1 + 2 + 4,
        ("Labels.load", "train.py:50"): 8 + 16 + 32,
        ("look_up", "train.py:3"): 64,
        ("threads of native code", None): 128,
        ("not sampled", None): 256,
        ("read", "io.py:1"): 512,
    }
    assert (io.read_bytes, io.delivered_bytes) == (1023, 600)


@pytest.mark.parametrize(("times", "expected"), [(2, []), (3, [ReopenedFiles("a.h5", 1, 3, 0.003, 0.009)])])
def test_a_file_that_is_opened_again_and_again(times, expected):
    calls = [Call("open", "/d/a.h5"), Call("read", "/d/a.h5", 5)] * times
    calls += [Call("open", "/d/b.h5"), *[Call("open", "/d/missing", -2)] * 5]
    assert list(worker_profile(calls).reopenings.values()) == expected


def test_notes_say_if_nothing_was_seen_or_not_all_was_kept():
    run, _ = one_trainer(io=True)
    assert ["saw no call on a data file" in note for note in run.report().notes] == [True]
    add_log(run, [Call("stat", "/a")], is_cut_short=True)
    assert ["more file calls than are kept" in note for note in run.report().notes] == [True]


def test_the_same_operation_counts_for_more_than_the_nearest_call():
    opener, reader = ([("/p/train.py", 3, name)] for name in ("opener", "reader"))
    calls = [Call("read", "/d/a.jpg", stack=reader), Call("open", "/d/a.jpg", stack=opener)]
    calls += [Call("open", "/d/b.jpg"), Call("read", "/d/b.jpg"), Call("read", "/d/a.jpg")]
    stages = worker_profile(calls).loader.io.stages
    assert {stage.name: stage.operations for stage in stages} == {"reader": {"read": 3}, "opener": {"open": 2}}
