"""Nothing of the user's is deleted, and no accident in a run's folder costs the run or doubles a count."""

import errno
import fcntl
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest
from support import TESTS, UNSTALL, cli, profile, wait_until, write
from synthetic import Synthetic

import unstall
from unstall.capture.launcher import claim, liveness, manifest
from unstall.common.sheets import append_rows
from unstall.live.follower import Follower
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
    with unstall.record(folder, force=force) as recording:
        list(unstall.watch(range(batches)))
    return recording.report()


def replace(folder):
    with claim.claimed(folder, manifest.describe(["new"]), force=True):
        pass


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("content", [b"", b'{"format": "mine", "tool": "unstall-run"}'])
def test_force_keeps_the_users_files_whatever_they_are_called(tmp_path, content):
    record(tmp_path)
    names = ["detector.events", "worker-1.events", "io-notes.calls", "emulation.json", "manifest.json", "attached"]
    names += ["finished", "trial.json", "trials/0001/trial.json", "trials/0001/manifest.json"]
    theirs = dict.fromkeys(names, content)
    stream = next(tmp_path.glob("consumer-*"))
    theirs[f"{stream.stem} (copy).events"] = stream.read_bytes()
    for name, data in theirs.items():
        write(tmp_path / name, "").write_bytes(data)
    (tmp_path / "folder.events").mkdir()
    assert unstall.load(tmp_path).loaders[0].batches == 3
    report = record(tmp_path, 7, force=True)
    assert (report.complete, [loader.batches for loader in report.loaders]) == (True, [7])
    assert theirs.items() <= files(tmp_path).items() and not stream.exists()


@pytest.mark.parametrize("name", [layout.MANIFEST, "worker-vm-1-0123abcd.events", "io-vm-1-ab.calls"])
def test_a_file_of_the_users_with_a_name_that_a_run_needs_is_refused(tmp_path, name):
    write(tmp_path / name, "mine")
    with pytest.raises(unstall.UnstallError, match=f"{name} exists, and unstall did not write it"):
        replace(tmp_path)
    assert files(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("name", ["format-1", "format-2", "benchmark-1"])
def test_force_removes_all_of_a_stored_run(tmp_path, name):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    replace(tmp_path)
    assert list(files(tmp_path)) == [layout.MANIFEST]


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
    assert files(tmp_path) == {"finished": b"mine"}


def test_a_page_never_replaces_a_file_of_a_run(tmp_path):
    record(tmp_path)
    before = files(tmp_path)
    done = cli("report", tmp_path, "--html", tmp_path / layout.MANIFEST, "--force")
    assert (done.returncode, files(tmp_path)) == (2, before) and "is part of a run" in done.stderr


@pytest.mark.parametrize("kill_launcher", [False, True])
def test_force_refuses_a_run_that_is_still_recording_but_not_one_that_was_killed(tmp_path, kill_launcher):
    write(tmp_path / "train.py", WAITS)
    with subprocess.Popen([*UNSTALL, "run", "-o", "run", "train.py"], cwd=tmp_path, start_new_session=True) as job:
        try:
            wait_until((tmp_path / "pid").exists)
            if kill_launcher:
                job.kill()
                job.wait()
            before = set(files(tmp_path / "run"))
            with pytest.raises(unstall.UnstallError, match="is still being recorded by process"):
                replace(tmp_path / "run")
            assert set(files(tmp_path / "run")) == before
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: not liveness.writers(tmp_path / "run", "consumer"))
    replace(tmp_path / "run")
    assert list(files(tmp_path / "run")) == [layout.MANIFEST]


def test_a_recording_on_another_host_counts_until_it_has_been_silent(tmp_path, monkeypatch):
    record(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(liveness, "host_name", lambda: "far")
        marker = liveness.mark(tmp_path)
    with pytest.raises(unstall.UnstallError, match="a process on far"):
        replace(tmp_path)
    os.utime(marker, (1e9, 1e9))
    replace(tmp_path)


def test_a_process_that_only_has_the_id_of_an_earlier_writer_is_none(tmp_path):
    stream = tmp_path / f"worker-{writer.host_name()}-{os.getpid()}-0123abcd.events"
    stream.touch()
    assert [process.pid for process in liveness.writers(tmp_path, "worker")] == [os.getpid()]
    os.utime(stream, (1e9, 1e9))
    assert liveness.writers(tmp_path, "worker") == []


def test_a_lock_that_was_left_behind_is_taken_over_and_moves_no_random_state(tmp_path, monkeypatch):
    monkeypatch.setattr(runfile_folder, "_ABANDONED_SECONDS", 0.05)
    (tmp_path / LOCK_NAME).touch()
    state = random.getstate()
    replace(tmp_path)
    assert (list(files(tmp_path)), random.getstate()) == ([layout.MANIFEST], state)


def test_a_file_system_without_flock(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    record(tmp_path)
    assert record(tmp_path, 4, force=True).loaders[0].batches == 4
    append_rows(tmp_path / "rows.csv", ["a"], [{"a": 1}])
    assert (tmp_path / "rows.csv").read_text() == "a\n1\n"


def test_a_program_may_empty_its_output_folder_and_write_its_own_manifest(tmp_path, run_source):
    outcome = run_source("""
        import os, shutil, unstall
        shutil.rmtree("run0")
        os.mkdir("run0")
        open("run0/manifest.json", "x").write("{}")
        list(unstall.watch(range(9)))
    """)
    assert (outcome.loader.batches, (outcome.folder / "manifest.json").read_text()) == (9, "{}")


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
    assert cli("report", folder, "--html", tmp_path / "page.html").returncode == 0
    with pytest.raises(unstall.UnstallError, match="already holds a run"):
        record(folder)
    replace(folder)
    assert list(files(folder)) == [layout.MANIFEST]


def test_a_run_of_format_1_whose_program_wrote_its_own_manifest(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    write(folder / layout.MANIFEST_1, '{"step": 1}')
    report = unstall.load(folder)
    assert report.loaders[0].batches == unstall.load(FIXTURES / "format-1").loaders[0].batches
    assert any("manifest is empty, damaged or missing" in note for note in report.notes)
    replace(folder)
    assert sorted(files(folder)) == [layout.MANIFEST_1, layout.MANIFEST]


@pytest.mark.parametrize("rename", ["{} (copy)", "Copy of {}", "{}.sync-conflict-1", "backup", None])
@pytest.mark.parametrize("cut", [None, "copy", "original"])
def test_a_copied_stream_counts_once(tmp_path, rename, cut):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    for number, stream in enumerate(sorted(folder.glob("*.events"))):
        name = f"worker-vm-1-0000000{number}" if rename is None else rename.format(stream.stem) + str(number)
        copy = shutil.copy(stream, folder / f"{name}.events")
        if cut:
            os.truncate(copy if cut == "copy" else stream, stream.stat().st_size // 2)
    report, stored = unstall.load(folder), unstall.load(FIXTURES / "format-1")
    assert [(one.batches, one.samples) for one in report.loaders] == [
        (one.batches, one.samples) for one in stored.loaders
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


@pytest.mark.parametrize("seed", range(20))
def test_writes_that_fail_now_and_then_lose_and_double_nothing(tmp_path, monkeypatch, seed):
    chance, run, real_write = random.Random(seed), Synthetic(tmp_path), os.write

    def flaky(descriptor, data):
        written = real_write(descriptor, data[: chance.randint(1, len(data))])
        if chance.random() < 0.3:
            raise OSError(errno.EIO, "Input/output error")
        return written

    source = run.source()
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", flaky)
        for _ in range(10):
            run.epoch(source, [1] * 7, 2)
            run.writer.flush()
    report = unstall.load(run.close())
    assert (report.complete, report.loaders[0].batches, report.loaders[0].samples) == (True, 70, 280)


def test_a_writer_keeps_only_so_much(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_UNWRITTEN_BYTES", 2000)
    stream = writer.StreamWriter(str(tmp_path / "missing"), "consumer")
    stream.flush()
    stream.event("note", text="x" * 2000)
    with pytest.raises(FileNotFoundError):
        stream.flush()


@pytest.mark.parametrize("closed", [(0,), (1,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("options", [(), ("--live",)])
def test_run_with_closed_streams_leaves_them_closed_for_the_program(tmp_path, closed, options):
    source = """
        import json, sys, unstall
        list(unstall.watch(range(9)))
        json.dump([n for n, s in enumerate((sys.stdin, sys.stdout, sys.stderr)) if s is None], open("closed", "w"))
        sys.exit(7)
    """
    write(tmp_path / "train.py", source)
    outcome = profile(
        tmp_path / "run", *options, "train.py", status=7, cwd=tmp_path, preexec_fn=lambda: list(map(os.close, closed))
    )
    assert (outcome.loader.batches, json.loads((tmp_path / "closed").read_text())) == (9, list(closed))
    assert "Traceback" not in outcome.stderr


def test_run_keeps_the_status_when_nobody_reads_stderr(tmp_path):
    reader, pipe = os.pipe()
    os.close(reader)
    command = [*UNSTALL, "run", "-o", tmp_path, "--", sys.executable, "-c", "raise SystemExit(7)"]
    assert subprocess.run(command, stderr=pipe).returncode == 7
    os.close(pipe)
