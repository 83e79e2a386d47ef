"""Nothing of the user's is deleted, and no accident in a run's folder costs the run or doubles a count."""

import errno
import fcntl
import os
import random
import shutil
import signal
import subprocess

import pytest
from in_process import call_cli
from launching import quiet_run_command
from support import TESTS, wait_until, write
from synthetic import Synthetic

import unstall
from unstall.capture.launcher import liveness
from unstall.capture.launcher.claim import claim_folder
from unstall.capture.launcher.liveness import create_open_marker, find_running_writers
from unstall.capture.launcher.manifest import build_manifest
from unstall.common.sheets import append_rows
from unstall.runfile import folder as runfile_folder
from unstall.runfile import layout, writer
from unstall.runfile.folder import LOCK_NAME

FIXTURES = TESTS / "fixtures"
WAITS = """
import os, pathlib, time, unstall
list(unstall.watch(range(5)))
pathlib.Path("pid.part").write_text(str(os.getpid()))
os.rename("pid.part", "pid")
while not os.path.exists("go"):
    time.sleep(0.02)
"""


def record(folder, batches=3, force=False):
    """Write a run as a recorder does, and return its report."""
    with claim_folder(folder, build_manifest(["train"]), force=force):
        run = Synthetic(folder)
        run.epoch(run.source(), [1] * batches, 1)
        (run.close() / layout.ATTACHED).touch()
    return unstall.load(folder)


def replace_run(folder):
    with claim_folder(folder, build_manifest(["new"]), force=True):
        pass


def read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("content", [b"", b'{"format": "mine", "tool": "unstall-run"}'])
def test_force_keeps_the_users_files_whatever_they_are_called(tmp_path, content):
    record(tmp_path)
    names = ["detector.events", "worker-1.events", "io-notes.calls", "emulation.json", "manifest.json", "attached"]
    names += ["finished", "trial.json", "trials/0001/trial.json", "trials/0001/manifest.json"]
    users_files = dict.fromkeys(names, content)
    stream = next(tmp_path.glob("consumer-*"))
    users_files[f"{stream.stem} (copy).events"] = stream.read_bytes()
    for name, data in users_files.items():
        write(tmp_path / name, "").write_bytes(data)
    (tmp_path / "folder.events").mkdir()
    assert unstall.load(tmp_path).loaders[0].batches == 3
    report = record(tmp_path, 7, force=True)
    assert (report.complete, [loader.batches for loader in report.loaders]) == (True, [7])
    assert users_files.items() <= read_files(tmp_path).items() and not stream.exists()


@pytest.mark.parametrize("name", [layout.MANIFEST, "worker-vm-1-0123abcd.events", "io-vm-1-ab.calls"])
def test_a_file_of_the_users_with_a_name_that_a_run_needs_is_refused(tmp_path, name):
    write(tmp_path / name, "mine")
    with pytest.raises(unstall.UnstallError, match=f"{name} exists, and unstall did not write it"):
        replace_run(tmp_path)
    assert read_files(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("name", ["format-1", "format-2", "benchmark-1"])
def test_force_removes_all_of_a_stored_run(tmp_path, name):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    replace_run(tmp_path)
    assert list(read_files(tmp_path)) == [layout.MANIFEST]


def test_runs_that_the_user_keeps_under_trials_are_not_a_benchmarks(tmp_path):
    record(tmp_path / "trials" / "0001")
    record(tmp_path)
    record(tmp_path, force=True)
    with pytest.raises(unstall.UnstallError, match="0001"):
        unstall.bench(range(5), folder=tmp_path, force=True, progress=False)
    assert unstall.load(tmp_path / "trials" / "0001").loaders[0].batches == 3


def test_a_benchmark_does_not_write_over_a_file_called_finished(tmp_path):
    write(tmp_path / "finished", "mine")
    with pytest.raises(unstall.UnstallError, match="finished exists"):
        unstall.bench(range(5), folder=tmp_path, force=True, progress=False)
    assert read_files(tmp_path) == {"finished": b"mine"}


def test_a_page_never_replaces_a_file_of_a_run(tmp_path):
    record(tmp_path)
    before = read_files(tmp_path)
    done = call_cli("report", tmp_path, "--html", tmp_path / layout.MANIFEST, "--force")
    assert (done.returncode, read_files(tmp_path)) == (2, before) and "is part of a run" in done.stderr


@pytest.mark.parametrize("kill_launcher", [False, True])
def test_force_refuses_a_run_that_is_still_recording_but_not_one_that_was_killed(tmp_path, kill_launcher):
    write(tmp_path / "train.py", WAITS)
    with subprocess.Popen([*quiet_run_command(), "-o", "run", "train.py"], cwd=tmp_path, start_new_session=True) as job:
        try:
            wait_until((tmp_path / "pid").exists)
            if kill_launcher:
                job.kill()
                job.wait()
            before = set(read_files(tmp_path / "run"))
            with pytest.raises(unstall.UnstallError, match="is still being recorded by process"):
                replace_run(tmp_path / "run")
            assert set(read_files(tmp_path / "run")) == before
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: not find_running_writers(tmp_path / "run", "consumer"))
    replace_run(tmp_path / "run")
    assert list(read_files(tmp_path / "run")) == [layout.MANIFEST]


def test_a_recording_on_another_host_counts_until_it_has_been_silent(tmp_path, monkeypatch):
    record(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(liveness, "host_name", lambda: "far")
        marker = create_open_marker(tmp_path)
    with pytest.raises(unstall.UnstallError, match="a process on far"):
        replace_run(tmp_path)
    os.utime(marker, (1e9, 1e9))
    replace_run(tmp_path)


def test_a_process_that_only_has_the_id_of_an_earlier_writer_is_none(tmp_path):
    stream = tmp_path / f"worker-{writer.host_name()}-{os.getpid()}-0123abcd.events"
    stream.touch()
    assert [process.pid for process in find_running_writers(tmp_path, "worker")] == [os.getpid()]
    os.utime(stream, (1e9, 1e9))
    assert find_running_writers(tmp_path, "worker") == []


def test_a_lock_that_was_left_behind_is_taken_over_and_moves_no_random_state(tmp_path, monkeypatch):
    monkeypatch.setattr(runfile_folder, "_ABANDONED_LOCK_SECONDS", 0.05)
    (tmp_path / LOCK_NAME).touch()
    state = random.getstate()
    replace_run(tmp_path)
    assert (list(read_files(tmp_path)), random.getstate()) == ([layout.MANIFEST], state)


def test_a_file_system_without_flock(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    record(tmp_path)
    assert record(tmp_path, 4, force=True).loaders[0].batches == 4
    append_rows(tmp_path / "rows.csv", ["a"], [{"a": 1}])
    assert (tmp_path / "rows.csv").read_text() == "a\n1\n"


@pytest.mark.parametrize(
    "left", [b"", bytes(300), 7, 100, None], ids=["empty", "zeros", "7 bytes", "100 bytes", "none"]
)
@pytest.mark.parametrize("name", ["format-1", "format-2", "benchmark-1"])
def test_a_run_whose_manifest_was_lost_opens_and_can_be_replaced(tmp_path, name, left):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    path = next(path for path in (folder / layout.MANIFEST, folder / layout.MANIFEST_1) if path.exists())
    if left is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:left] if isinstance(left, int) else left)
    batches = [[loader.batches for loader in unstall.load(run).loaders] for run in (folder, FIXTURES / name)]
    assert batches[0] == batches[1]
    if left is None:
        assert call_cli("report", folder, "--html", tmp_path / "page.html").returncode == 0
    with pytest.raises(unstall.UnstallError, match="already holds a run"):
        record(folder)
    replace_run(folder)
    assert list(read_files(folder)) == [layout.MANIFEST]


def test_a_run_of_format_1_whose_program_wrote_its_own_manifest(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    write(folder / layout.MANIFEST_1, '{"step": 1}')
    report = unstall.load(folder)
    assert report.loaders[0].batches == unstall.load(FIXTURES / "format-1").loaders[0].batches
    assert any("manifest is empty, damaged or missing" in note for note in report.notes)
    replace_run(folder)
    assert sorted(read_files(folder)) == [layout.MANIFEST_1, layout.MANIFEST]


def test_a_link_is_never_unstalls(tmp_path):
    record(tmp_path / "other")
    stream = next(tmp_path.glob("other/consumer-*"))
    record(tmp_path / "run")
    (link := tmp_path / "run" / layout.ATTACHED).unlink()
    link.symlink_to(tmp_path / "other" / layout.ATTACHED)
    replace_run(tmp_path / "run")
    assert link.is_symlink()
    (tmp_path / "run" / stream.name).symlink_to(stream)
    with pytest.raises(unstall.UnstallError, match="unstall did not write it"):
        replace_run(tmp_path / "run")


def test_folders_of_the_same_second_get_numbers_and_trials_take_the_next_free_one(tmp_path):
    names = [runfile_folder.create_dated_folder("demo-", parent=tmp_path, stamp="1").name for _ in range(3)]
    assert names == ["demo-1", "demo-1-2", "demo-1-3"]
    trials = [runfile_folder.create_trial(tmp_path, build_manifest(["bench"]), 9).name for _ in range(2)]
    assert trials == ["0009", "0010"]


def test_a_failed_atomic_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    runfile_folder.write_atomically(tmp_path / "result", b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(unstall.UnstallError, match="No space left"):
        runfile_folder.write_atomically(tmp_path / "result", b"new")
    assert read_files(tmp_path) == {"result": b"old"}
