"""Programs that die, and recordings that fail."""

import errno
import os
import resource
import signal
import subprocess

import psutil
import pytest
from recorder_support import calls_of_kind, read_streams, record_program
from support import UNSTALL, wait_until, write

import unstall
from unstall.capture import session
from unstall.capture.recorder.process import current_recorder
from unstall.capture.sampler.loader_state import LoaderState

# It reads 20 batches, leaves the ids of its processes in a file, and then reads on once there is a file named "go".
DOOMED = """
    import itertools, multiprocessing, os, pathlib, sys, time, unstall

    if sys.argv[1] == "torch":
        import numpy, torch
        # Arrays travel through the pipe itself, so a worker that is left alone blocks on it.
        rows = [numpy.zeros(50_000)] * 100_000
        loader = torch.utils.data.DataLoader(rows, 4, num_workers=2, collate_fn=numpy.stack)
    else:
        loader = unstall.watch(itertools.repeat([0]))
    for number, _ in enumerate(loader, 1):
        if number == 20:
            pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            pathlib.Path("pids.tmp").write_text(" ".join(map(str, pids)))
            os.rename("pids.tmp", "pids")
            while not os.path.exists("go"):
                time.sleep(0.01)
            raise ValueError("the loss is NaN")
"""


def living_processes(session_id):
    def belongs(process):
        try:
            return os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE
        except (OSError, psutil.Error):
            return False

    return [process for process in psutil.process_iter() if belongs(process)]


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("library", "fault", "status", "cause"),
    [
        slow("torch", lambda job, pids: os.kill(pids[0], signal.SIGKILL), -9, "SIGKILL", id="trainer killed"),
        slow("torch", lambda job, pids: os.kill(pids[1], signal.SIGKILL), 1, "RuntimeError", id="worker killed"),
        pytest.param("none", lambda job, pids: os.killpg(job.pid, signal.SIGINT), -2, "KeyboardInterrupt", id="ctrl-c"),
        pytest.param("none", lambda job, pids: job.terminate(), -15, "SIGTERM", id="terminated"),
        pytest.param("none", lambda job, pids: os.killpg(job.pid, signal.SIGKILL), -9, "was killed", id="job killed"),
        pytest.param("none", None, 1, "ValueError", id="exception"),
    ],
)
def test_a_run_that_is_cut_off_keeps_its_batches_and_says_why(tmp_path, library, fault, status, cause):
    command = [*UNSTALL, "run", "-o", "run", write(tmp_path / "train.py", DOOMED), library]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, env=environment) as job:
        try:
            wait_until((tmp_path / "pids").exists)
            wait_until(lambda: len(calls_of_kind(read_streams(tmp_path / "run")[0])) == 20)
            assert not unstall.load(tmp_path / "run").complete
            if fault:
                fault(job, [int(pid) for pid in (tmp_path / "pids").read_text().split()])
                job.wait(60)
        finally:
            (tmp_path / "go").touch()
    assert job.returncode == status
    wait_until(lambda: not living_processes(job.pid))
    report = unstall.load(tmp_path / "run")
    assert (report.complete, report.loaders[0].batches) == (False, 20) and cause in report.notes[0]


@pytest.mark.usefixtures("without_bytecode")
def test_a_full_disk_gives_one_warning_for_all_processes(run_source):
    program = """
        import os, unstall
        for _ in range(2):
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                list(unstall.watch(range(5000)))
                os._exit(0)
        print(len(list(unstall.watch(range(5000)))))
    """
    outcome = run_source(program, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)))
    assert outcome.stdout == "5000\n"
    assert outcome.stderr.count("unstall: warning") == 1 and "Traceback" not in outcome.stderr
    assert not outcome.report.complete


def test_a_lost_folder_gives_one_warning(tmp_path):
    program = "import os, unstall; list(unstall.watch(range(9))); os.rename('run', 'moved'); print('finished')"
    recorded = record_program(tmp_path, program, warnings=1)
    assert recorded.stdout == "finished\n" and "Traceback" not in recorded.stderr
    assert read_streams(tmp_path / "moved")[0].end is None


def test_a_program_that_leaves_by_os_exit_is_complete(tmp_path):
    recorded = record_program(tmp_path, "import os, unstall; list(unstall.watch(range(9))); os._exit(0)")
    assert (recorded.stream.end.error, recorded.batches) == (None, 9)


def test_a_forked_child_records_only_its_own_batches(tmp_path):
    program = """
        import os, unstall
        list(unstall.watch(range(5)))
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            list(unstall.watch(range(2)))
    """
    streams = read_streams(record_program(tmp_path, program).folder)
    assert sorted(len(calls_of_kind(stream)) for stream in streams) == [2, 5]


def test_a_bug_in_the_recorder_ends_the_recording_and_not_the_program(tmp_path, recorder, monkeypatch, capfd):
    recorder.session.stderr = session.file_identity(2)
    monkeypatch.setattr(LoaderState, "add_measured", None)
    assert list(unstall.watch(range(30))) == list(unstall.watch(range(30))) == list(range(30))
    (stream,) = read_streams(tmp_path)
    assert current_recorder() is None and stream.end is None
    assert stream.notes == (
        f"Recording stopped early in process {os.getpid()}: TypeError: 'NoneType' object is not callable.",
    )
    assert capfd.readouterr().err.count("unstall: warning") == 1


@pytest.mark.parametrize(("in_worker", "has_lease", "warnings"), [(False, True, 1), (True, True, 1), (True, False, 0)])
def test_only_the_first_process_to_fail_warns(tmp_path, capfd, in_worker, has_lease, warnings):
    (tmp_path / session.WARNING_TOKEN).touch()
    for _ in range(2):
        failing = session.Session("folder", str(tmp_path) if has_lease else "")
        failing.in_worker = in_worker
        failing.fail(OSError(errno.ENOSPC, "No space left on device"))
    warning = "unstall: warning: recording to folder stopped (No space left on device). The program runs on.\n"
    assert capfd.readouterr().err == warning * warnings


def test_an_object_that_is_too_odd_to_inspect_leaves_one_note(finish):
    assert [session.try_inspect(int, text) for text in ("odd", "odd", "3")] == [None, None, 3]
    assert finish().notes == ("A look at a batch or a dataset raised ValueError; findings may be missing.",)


@pytest.mark.parametrize("guard", [lambda *call: session.guarded(call[0])(*call[1:]), session.try_inspect])
def test_the_exception_of_a_signal_handler_passes_the_guards(finish, guard):
    def on_timeout(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, on_timeout)
    try:
        with pytest.raises(TimeoutError):
            guard(signal.raise_signal, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert finish().notes == ()
