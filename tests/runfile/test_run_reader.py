"""Stored runs open, and damage to them costs as little as it can and gets a clear error."""

import json
import math
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import call_cli
from support import TESTS, write
from synthetic import Synthetic

import unstall
from unstall.api.rendering import render_json, render_text
from unstall.live.follower import Follower
from unstall.runfile import layout
from unstall.runfile.codes import CallKind
from unstall.runfile.json_file import read_json
from unstall.runfile.reader import read_run
from unstall.runfile.stream_reader import StreamReader
from unstall.runfile.writer import _pack_block

FIXTURES = TESTS / "fixtures"
STORED = FIXTURES / "format-1"
FILES = sorted(path.name for path in STORED.glob("*.events"))
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def copy_with_change(factory, name, change):
    folder = shutil.copytree(STORED, factory.mktemp("changed"), dirs_exist_ok=True)
    (folder / name).write_bytes(change(bytearray((STORED / name).read_bytes())))
    return folder


def test_a_stored_run_of_format_1_opens_whole():
    report = unstall.load(STORED)
    train, validation = report.loaders
    assert (report.complete, report.verdict, report.exit_status) == (True, "input-bound", 0)
    assert (train.role, train.batches, train.samples, train.epoch_count) == ("train", 24, 92, 2)
    assert (validation.role, validation.samples) == ("eval", 16)
    assert (train.stages[0].function, train.stages[0].location) == ("read", "train.py:8")
    assert train.worker_times.fetch_seconds == pytest.approx(0.04, rel=0.2)
    assert report.memory.peak_bytes > 100e6
    assert (report.unchecked, train.duplicate_fraction) == ((), 0)


def test_a_stored_run_of_format_2_opens_whole():
    report = unstall.load(STORED.with_name("format-2"))
    assert (report.complete, report.exit_status, report.command) == (True, 0, ("python", "train.py"))
    assert [(loader.rank, loader.batches, loader.samples) for loader in report.loaders] == [(0, 20, 160), (1, 20, 160)]
    assert "started 2 times" in report.notes[0]


@seeded
@given(name=st.sampled_from(FILES), kept=st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_loses_its_tail_alone(tmp_path_factory, name, kept):
    report = unstall.load(copy_with_change(tmp_path_factory, name, lambda data: data[: int(kept * len(data))]))
    batches = sum(loader.batches for loader in report.loaders)
    assert batches <= 28 if name.startswith("consumer") else batches == 28
    assert not report.complete or name.startswith("worker")
    assert render_text(report) and json.loads(render_json(report))


@settings(seeded, max_examples=80)
@given(name=st.sampled_from(FILES), place=st.floats(0, 1, exclude_max=True), flip=st.integers(1, 255))
def test_any_changed_byte_is_noticed(tmp_path_factory, name, place, flip):
    def corrupt(data):
        data[int(place * len(data))] ^= flip
        return data

    with pytest.raises(unstall.UnstallError, match=name):
        unstall.load(copy_with_change(tmp_path_factory, name, corrupt))


@seeded
@given(place=st.floats(0, 1, exclude_max=True), junk=st.binary(max_size=8))
def test_a_damaged_manifest_opens_or_is_refused(tmp_path_factory, place, junk):
    def corrupt(data):
        index = int(place * len(data))
        return data[:index] + junk + data[index + 1 :]

    try:
        report = unstall.load(copy_with_change(tmp_path_factory, layout.MANIFEST_1, corrupt))
    except unstall.UnstallError as error:
        assert layout.MANIFEST_1 in str(error)
    else:
        assert report.loaders[0].samples == 92


rows = st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 7), st.integers(0, 9), st.integers(-5, 9))


@settings(seeded, max_examples=50)
@given(st.lists(st.tuples(rows, st.integers(-1, 9), st.integers(0, 63)), max_size=40))
def test_any_order_of_calls_gives_a_sound_report(tmp_path_factory, calls):
    run = Synthetic(tmp_path_factory.mktemp("any"))
    known = (run.source("A"), run.source("B"))
    for row, samples, flags in calls:
        run.call(*row, samples, flags)
    report = unstall.load(run.close())
    counted = sum(source in known and epoch > 0 and kind == CallKind.BATCH for (source, epoch, kind, *_), _, _ in calls)
    assert sum(loader.batches for loader in report.loaders) == counted
    assert all(0 <= (loader.wait_fraction or 0) <= 1 for loader in report.loaders)
    assert render_text(report) and json.loads(render_json(report))


def test_zeros_in_place_of_the_tail_are_a_torn_tail(copy):
    with (copy / FILES[0]).open("ab") as file:
        file.write(bytes(5000))
    report = unstall.load(copy)
    assert (report.complete, report.loaders[0].samples) == (False, 92)


def test_a_manifest_that_an_editor_saved_and_stray_files(copy):
    manifest = copy / layout.MANIFEST_1
    manifest.write_bytes(manifest.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    (copy / f"._{FILES[0]}").write_bytes(b"resource fork")
    (copy / "notes.txt").write_text("a slow run")
    assert unstall.load(copy) == unstall.load(STORED)


def newer_manifest(folder):
    manifest = folder / layout.MANIFEST_1
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3, "cores": "changed"}))


def emptied(folder):
    for path in folder.iterdir():
        path.unlink()
    return folder


def append_block(kind, payload):
    def append(folder):
        with (folder / FILES[0]).open("ab") as file:
            file.write(_pack_block(kind, payload))

    return append


def newer_stream(folder):
    (folder / FILES[0]).write_bytes(layout.FILE_HEADER.pack(layout.MAGIC, 3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (emptied, "is not a run"),
        (lambda folder: (folder / layout.MANIFEST).write_text('{"name": "app"}'), "another program's"),
        (lambda folder: (emptied(folder) / layout.MANIFEST).write_text("[" * 100_000), "is damaged"),
        (lambda folder: (folder / layout.MANIFEST_1).write_bytes(b" " * (5 << 20)), "over 4 MiB"),
        (lambda folder: (folder / FILES[0]).write_text("some text"), "is damaged at byte 0"),
        (lambda folder: (folder / "worker-vm-1-00000000.events").mkdir(), "not a plain file"),
        (lambda folder: (emptied(folder) / layout.MANIFEST).write_text("{}", "utf-16"), "not UTF-8 text"),
        (append_block(99, b""), "a block is of no known kind"),
        (append_block(layout.CALLS.block, bytes(37)), "a block is of no known kind"),
        (append_block(layout.QUICK_BLOCK, bytes(24)), "a block is of no known kind"),
        (append_block(layout.EVENTS_BLOCK, b'[{"end": {"time": "late"}}]'), "an event is malformed"),
        (append_block(layout.EVENTS_BLOCK, b'[{"stack": {"id": 1, "frames": [99999]}}]'), "a frame that is not there"),
        (newer_manifest, "Upgrade unstall"),
        (newer_stream, "Upgrade unstall"),
    ],
)
def test_clear_errors(copy, damage, message):
    damage(copy)
    done = call_cli("report", copy)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr and str(copy) in done.stderr
    assert "Traceback" not in done.stderr


def test_the_parent_of_a_run_points_to_it(copy):
    assert f"Did you mean {copy}?" in call_cli("report", copy.parent).stderr


@pytest.mark.parametrize("lost_bytes", [1, 30])
def test_a_file_that_stops_in_a_block_is_torn_and_is_read_on_once_it_grows(tmp_path, lost_bytes):
    run = Synthetic(tmp_path)
    run.writer.flush()
    run.writer.add(layout.GPU, 1, 2, 3, 4)
    run.writer.flush()
    [path] = tmp_path.glob("*.events")
    whole, reader = path.read_bytes(), StreamReader(path)
    path.write_bytes(whole[:-lost_bytes])
    assert (len(reader.read().gpu), read_run(tmp_path).torn) == (0, (path.name,))
    path.write_bytes(whole)
    assert (reader.read().gpu.tolist(), reader.torn, read_run(tmp_path).torn) == ([(1, 2, 3, 4)], False, ())


def test_json_is_validated_and_may_hold_infinity(tmp_path):
    path = write(tmp_path / "settings.json", '{"limit": Infinity}')
    assert read_json(path, dict[str, float]) == {"limit": math.inf}
    with pytest.raises(unstall.UnstallError, match=r"settings.json is damaged: Expected `str`"):
        read_json(path, dict[str, str])
    with pytest.raises(unstall.UnstallError, match="not a plain file"):
        read_json(tmp_path, object)


@pytest.mark.parametrize("rename", ["{} (copy)", "Copy of {}", "{}.sync-conflict-1", "backup", None])
@pytest.mark.parametrize("cut", ["copy", "original"])
def test_a_copied_stream_counts_once(tmp_path, rename, cut):
    folder = shutil.copytree(STORED, tmp_path / "run")
    for number, stream in enumerate(sorted(folder.glob("*.events"))):
        name = f"worker-vm-1-0000000{number}" if rename is None else rename.format(stream.stem) + str(number)
        copy = shutil.copy(stream, folder / f"{name}.events")
        os.truncate(copy if cut == "copy" else stream, stream.stat().st_size // 2)
    report, stored = unstall.load(folder), unstall.load(STORED)
    assert [(loader.batches, loader.samples) for loader in report.loaders] == [
        (loader.batches, loader.samples) for loader in stored.loaders
    ]
    assert report.cpu == stored.cpu


def test_a_copy_counts_once_in_the_live_view(tmp_path):
    run = Synthetic(tmp_path)
    run.epoch(run.source(), [1] * 30, 9)
    stream = next(run.close().glob("*.events"))
    for name in ("copy.events", "consumer-vm-1-0000000a.events"):
        shutil.copy(stream, tmp_path / name)
    write(tmp_path / "detector.events", "1,muon")
    assert Follower(tmp_path, 1).read().loaders[0].totals.batches == 30


def test_a_copied_trial_or_addition_counts_once(tmp_path):
    benchmark = shutil.copytree(FIXTURES / "benchmark-1", tmp_path / "benchmark")
    shutil.copytree(benchmark / "trials/0001", benchmark / "trials/0001 (copy)")
    assert unstall.load(benchmark).loaders == unstall.load(FIXTURES / "benchmark-1").loaders
    history = shutil.copytree(FIXTURES / "history-1", tmp_path / "history")
    before = unstall.History(history).trends()
    shutil.copy(next(history.glob("*.results.json")), history / "copy.results.json")
    assert unstall.History(history).trends() == before
