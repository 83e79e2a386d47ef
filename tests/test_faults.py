"""Programs that die, and recordings that fail."""

import os
import resource
import signal
import subprocess

import psutil
import pytest
from noise import despite_noise
from support import TESTS, UNSTALL, wait_until

import unstall
from unstall.capture.sampler.timer import SampleTimer


def alive_in_session(session):
    def belongs(process):
        try:
            return os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE
        except (OSError, psutil.Error):
            return False

    return [process for process in psutil.process_iter() if belongs(process)]


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (lambda job, pids: os.kill(pids[0], signal.SIGKILL), -signal.SIGKILL, "SIGKILL"),
        (lambda job, pids: os.kill(pids[1], signal.SIGKILL), 1, "RuntimeError"),
        (lambda job, pids: os.killpg(job.pid, signal.SIGINT), -signal.SIGINT, "KeyboardInterrupt"),
        (lambda job, pids: job.terminate(), -signal.SIGTERM, "SIGTERM"),
        (lambda job, pids: os.killpg(job.pid, signal.SIGKILL), -signal.SIGKILL, "was killed"),
        (None, 1, "ValueError"),
    ],
    ids=["trainer killed", "worker killed", "ctrl-c", "terminated", "whole job killed", "exception"],
)
def test_a_run_that_is_cut_off_keeps_all_but_its_last_second(tmp_path, fault, status, cause):
    command = [*UNSTALL, "run", "-o", "run", TESTS / "programs" / "doomed.py", *([] if fault else ["--raise"])]
    options = {"cwd": tmp_path, "start_new_session": True, "env": {**os.environ, "TMPDIR": str(tmp_path)}}
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, **options) as job:
        wait_until((tmp_path / "pids").exists)
        if fault:
            growing = unstall.load(tmp_path / "run")
            assert not growing.complete and growing.loaders[0].batches > 0
            fault(job, [int(pid) for pid in (tmp_path / "pids").read_text().split()])
    assert job.returncode == status
    wait_until(lambda: not alive_in_session(job.pid), seconds=2)
    times = [float(line) for line in (tmp_path / "log").read_text().split()]
    report = unstall.load(tmp_path / "run")
    assert not report.complete and cause in report.notes[0]
    assert sum(time < times[-1] - 1 for time in times) <= report.loaders[0].batches <= len(times) + 1


TRAINS_ON = """
import os, pathlib, shutil, sys, time, torch
for epoch in range(3):
    for batch in torch.utils.data.DataLoader(range(200), 2, num_workers=2):
        time.sleep(0.003)
    if epoch == 0 and "--lose-folder" in sys.argv:
        os.rename("run0", "moved")
print("finished")
"""


def test_a_full_disk_gives_one_warning(run_source):
    outcome = run_source(TRAINS_ON, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)))
    assert outcome.stdout == "finished\n"
    assert outcome.stderr.count("unstall: warning") == 1 and "Traceback" not in outcome.stderr
    assert not outcome.report.complete


def test_a_lost_folder_gives_one_warning(tmp_path, run_source):
    outcome = run_source(TRAINS_ON, "--lose-folder")
    assert outcome.stdout == "finished\n"
    assert outcome.stderr.count("unstall: warning") == 1 and "Traceback" not in outcome.stderr
    assert not unstall.load(tmp_path / "moved").complete


def test_a_bug_in_a_probe_ends_the_recording_and_not_the_program(run_source):
    outcome = run_source("""
        import time, unstall
        from unstall.capture.sampler.loader_state import LoaderState
        for number in unstall.watch(range(30)):
            time.sleep(0.01)
            if number == 10:
                LoaderState.add_measured = None
        print(number)
    """)
    assert outcome.printed == 29 and outcome.stderr.count("unstall: warning") == 1
    assert not outcome.report.complete and any("TypeError" in note for note in outcome.report.notes)


def test_a_program_that_leaves_by_os_exit_is_complete(run_source):
    outcome = run_source("import os, unstall; list(unstall.watch(range(9))); os._exit(0)")
    assert (outcome.report.complete, outcome.loader.batches) == (True, 9)


def test_sampling_interrupts_no_blocking_call(run_source):
    outcome = run_source("""
        import ctypes, unstall
        libc = ctypes.CDLL(None)

        def batches():
            for _ in range(1500):
                sum(range(20_000))
                yield [libc.usleep(200), libc.poll(None, 0, 0)]

        print(sum(batch != [0, 0] for batch in unstall.watch(batches())))
    """)
    assert outcome.printed == 0


@despite_noise
def test_a_program_that_takes_the_sampling_signal_keeps_it(run_source):
    outcome = run_source("""
        import signal, unstall
        calls = []
        signal.signal(signal.SIGURG, lambda *_: calls.append(1))

        def crunch():
            return [sum(range(500_000))]

        list(unstall.watch(crunch() for _ in range(100)))
        print(len(calls))
    """)
    assert (outcome.printed, outcome.loader.stages[0].name) == (0, "crunch")


def test_a_signal_that_is_handled_after_the_timer_was_disarmed_weighs_nothing():
    ticker = SampleTimer.create(lambda *_: None)
    ticker.arm(50, 50)
    ticker.disarm()
    try:
        assert ticker.take_elapsed_ns() == 0
    finally:
        ticker.close(forked=False)
