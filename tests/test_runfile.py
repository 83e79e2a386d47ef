import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, cli
from synthetic import Synthetic

import unstall
from unstall.api.rendering import render_json, render_text
from unstall.runfile import layout
from unstall.runfile.codes import CallKind

STORED = TESTS / "fixtures" / "format-1"
FILES = sorted(path.name for path in STORED.glob("*.events"))
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def changed(factory, name, change):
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
    report = unstall.load(changed(tmp_path_factory, name, lambda data: data[: int(kept * len(data))]))
    batches = sum(loader.batches for loader in report.loaders)
    assert batches <= 28 if name.startswith("consumer") else batches == 28
    assert not report.complete or name.startswith("worker")
    assert render_text(report) and json.loads(render_json(report))


@seeded
@given(name=st.sampled_from(FILES), place=st.floats(0, 1, exclude_max=True), flip=st.integers(1, 255))
def test_any_changed_byte_is_noticed(tmp_path_factory, name, place, flip):
    def corrupt(data):
        data[int(place * len(data))] ^= flip
        return data

    with pytest.raises(unstall.UnstallError, match=name):
        unstall.load(changed(tmp_path_factory, name, corrupt))


@seeded
@given(place=st.floats(0, 1, exclude_max=True), junk=st.binary(max_size=8))
def test_a_damaged_manifest_opens_or_is_refused(tmp_path_factory, place, junk):
    def corrupt(data):
        at = int(place * len(data))
        return data[:at] + junk + data[at + 1 :]

    try:
        report = unstall.load(changed(tmp_path_factory, layout.MANIFEST_1, corrupt))
    except unstall.UnstallError as error:
        assert layout.MANIFEST_1 in str(error)
    else:
        assert report.loaders[0].samples == 92


rows = st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 7), st.integers(0, 9), st.integers(-5, 9))


@seeded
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_and_stray_files(copy, encoding):
    manifest = copy / layout.MANIFEST_1
    manifest.write_bytes(manifest.read_text().replace("\n", "\r\n").encode(encoding))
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
        (newer_manifest, "Upgrade unstall"),
        (newer_stream, "Upgrade unstall"),
    ],
)
def test_clear_errors(copy, damage, message):
    damage(copy)
    done = cli("report", copy)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr and str(copy) in done.stderr
    assert "Traceback" not in done.stderr


def test_the_parent_of_a_run_points_to_it(copy):
    assert f"Did you mean {copy}?" in cli("report", copy.parent).stderr
