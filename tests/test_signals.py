"""Signals, descriptors and the exit status under `unstall run` are as they are without it."""

import contextlib
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
from support import UNSTALL, cli, wait_until, write

from unstall.capture.launcher.signals import CATCHABLE, STOPS

LAST = signal.SIGRTMAX
# Prints each signal as it takes it. Signals are passed on in order, so `LAST` comes behind any that came twice.
LISTENER = """
    import os, signal, sys
    heard = signal.valid_signals() - ({signal.SIGTSTP} if "stoppable" in sys.argv else set())
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    if "leaves" in sys.argv:
        os.setpgrp()
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(heard)) != signal.SIGRTMAX:
        print(+number, flush=True)
"""


class Job:
    """`unstall run` as the leader of a process group, as a shell starts it."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.program = psutil.Process(self.next_number())

    def next_number(self):
        assert select.select([self.process.stdout], [], [], 60)[0], "waited in vain"
        return int(self.process.stdout.readline())

    def members(self):
        return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]

    def to_unstall(self, number):
        os.kill(self.pid, number)

    def to_group(self, number):
        os.killpg(self.pid, number)

    def to_each(self, number):
        for member in self.members():
            member.send_signal(number)

    def to_each_backwards(self, number):
        for member in reversed(self.members()):
            member.send_signal(number)

    def by_command_line(self, number):
        for member in self.members():
            if "listen.py" in member.cmdline():
                member.send_signal(number)

    def finish(self):
        """The signals that the program has taken and that were not read yet."""
        self.to_unstall(LAST)
        output, self.stderr = self.process.communicate(timeout=60)
        assert self.process.returncode == 0, self.stderr
        return [int(word) for word in output.split()]


@pytest.fixture
def start(tmp_path):
    write(tmp_path / "listen.py", LISTENER)
    jobs = []

    def run(*arguments, options=(), before=lambda: None):
        process = subprocess.Popen(
            [*UNSTALL, "run", *options, "listen.py", *arguments],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            preexec_fn=lambda: (os.setpgrp(), before()),
        )
        jobs.append(process)
        return Job(process)

    yield run
    for process in jobs:
        with process, contextlib.suppress(psutil.Error):
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()


WAYS = [Job.to_unstall, Job.to_group, Job.to_each, Job.to_each_backwards, Job.by_command_line]


@pytest.mark.parametrize("arguments", [[], ["leaves"]], ids=["in the group", "in its own group"])
@pytest.mark.parametrize("send", WAYS)
def test_every_catchable_signal_arrives_once(start, send, arguments):
    job = start(*arguments)
    # A SIGCONT and a stop cancel each other while they are pending.
    for numbers in (CATCHABLE - STOPS - {LAST}, STOPS):
        for number in numbers:
            send(job, number)
        assert Counter(job.next_number() for _ in numbers) == Counter(numbers)
        job.to_unstall(LAST - 1)
        assert job.next_number() == LAST - 1
    assert job.finish() == []


def test_real_time_signals_are_counted_whichever_way_they_come(start):
    job = start()
    for send in WAYS * 20:
        send(job, signal.SIGRTMIN)
    assert job.finish() == [signal.SIGRTMIN] * 100


def test_a_signal_to_the_group_does_not_hide_the_next_one_to_unstall(start):
    job = start()
    for send in [Job.to_group, Job.to_unstall, Job.to_each, Job.to_unstall]:
        send(job, signal.SIGUSR1)
        assert job.next_number() == signal.SIGUSR1
        time.sleep(0.2)
    assert job.finish() == []


def test_a_signal_that_missed_unstall_does_not_hide_a_later_one(start):
    job = start()
    for member in job.members()[1:]:
        member.send_signal(signal.SIGUSR1)
    assert job.next_number() == signal.SIGUSR1
    time.sleep(2)
    job.to_unstall(signal.SIGUSR1)
    assert job.finish() == [signal.SIGUSR1]


def test_signals_are_passed_on_when_the_witnesses_are_dead_or_stopped(start):
    job = start()
    first, second = (member for member in job.members()[1:] if member != job.program)
    first.kill()
    second.suspend()
    job.to_unstall(signal.SIGTERM)
    assert job.finish() == [signal.SIGTERM]


def test_the_witnesses_end_if_unstall_is_killed(start):
    job = start()
    witnesses = [member for member in job.members()[1:] if member != job.program]
    job.process.kill()
    job.program.kill()

    def has_ended(witness):
        with contextlib.suppress(psutil.NoSuchProcess):
            witness.send_signal(signal.SIGHUP)
            return witness.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_ended, witnesses)))


def test_the_program_runs_if_the_witnesses_cannot_start(tmp_path):
    source = "import sys; from unstall.cli import main; sys.executable = '/no/python'; main()"
    done = subprocess.run([sys.executable, "-c", source, "run", "--", "sh", "-c", "exit 7"], cwd=tmp_path)
    assert done.returncode == 7


def test_the_live_view_outlives_a_signal_to_the_job(start):
    job = start(options=["--live"])
    members = job.members()
    job.to_group(signal.SIGALRM)
    job.to_unstall(signal.SIGRTMIN)
    assert [job.next_number(), job.next_number()] == [signal.SIGALRM, signal.SIGRTMIN]
    assert psutil.STATUS_ZOMBIE not in [member.status() for member in members]
    assert job.finish() == []


@pytest.mark.parametrize("resume", [Job.to_unstall, Job.to_group, Job.to_each])
@pytest.mark.parametrize("stop", [Job.to_unstall, Job.to_group])
def test_the_job_stops_and_goes_on_as_one(start, stop, resume):
    job = start("stoppable")
    for _ in range(2):
        stop(job, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert job.program.status() == psutil.STATUS_STOPPED
        resume(job, signal.SIGCONT)
        assert job.next_number() == signal.SIGCONT
        # Until unstall has run again, the kernel would act on a second SIGTSTP without asking it (docs/signals.md).
        job.to_unstall(signal.SIGRTMIN)
        assert job.next_number() == signal.SIGRTMIN
    assert job.finish() == []


def test_a_quick_stop_and_continue_leave_the_job_running(start):
    job = start("stoppable")
    for pause in range(30):
        for stop, resume in [
            (Job.to_group, Job.to_unstall),
            (Job.to_group, Job.to_group),
            (Job.to_unstall, Job.to_group),
        ]:
            stop(job, signal.SIGTSTP)
            time.sleep(pause / 10_000)
            resume(job, signal.SIGCONT)
    assert set(job.finish()) == {signal.SIGCONT}


def test_a_signal_to_a_stopped_job_arrives_once(start):
    job = start("stoppable")
    job.to_group(signal.SIGTSTP)
    os.waitpid(job.pid, os.WUNTRACED)
    job.to_group(signal.SIGTERM)
    time.sleep(1)
    job.to_group(signal.SIGCONT)
    assert job.finish() == [signal.SIGTERM, signal.SIGCONT]


def test_stopping_the_program_alone_does_not_stop_unstall(start):
    job = start()
    job.program.suspend()
    wait_until(lambda: job.program.status() == psutil.STATUS_STOPPED)
    job.program.resume()
    assert job.finish() == [signal.SIGCONT]


def test_a_signal_that_was_ignored_reaches_a_program_that_wants_it(start):
    job = start(before=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    job.to_unstall(signal.SIGHUP)
    assert job.finish() == [signal.SIGHUP]


def test_a_signal_from_before_the_program_started_is_kept_for_it(start):
    def block_and_send():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        subprocess.run(["sh", "-c", f"kill -USR1 -{os.getpid()}"], check=True)

    assert start(before=block_and_send).finish() == [signal.SIGUSR1]


def test_a_signal_to_the_group_in_the_programs_first_moment_arrives_once(tmp_path):
    script = "trap 'echo got' USR1; kill -USR1 0; sleep 1"
    assert cli("run", "--", "sh", "-c", script, cwd=tmp_path, start_new_session=True).stdout == "got\n"


def test_unstalls_own_failed_writes_send_the_program_nothing(start):
    job = start()
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (0, 0))
    time.sleep(1.5)  # the monitor tries to write meanwhile, and gives up only at the end
    assert job.finish() == [] and b"File too large" in job.stderr


def ignore_and_block():
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGTSTP, signal.SIGRTMIN):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGCHLD, LAST])


@pytest.mark.parametrize("before", [lambda: None, ignore_and_block, lambda: os.closerange(0, 1), lambda: os.close(2)])
@pytest.mark.parametrize("command", [["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"], ["ls", "/proc/self/fd"]])
def test_the_program_inherits_what_unstall_did(tmp_path, before, command):
    with open(os.devnull) as extra:
        options = {"cwd": tmp_path, "preexec_fn": before, "pass_fds": [extra.fileno()]}
        plain = subprocess.run(command, capture_output=True, text=True, check=True, **options)
        profiled = cli("run", "--", *command, **options)
    assert (profiled.returncode, profiled.stdout) == (0, plain.stdout)


def test_a_pipe_ends_when_the_program_closes_it(tmp_path):
    reader, writer = os.pipe()
    write(tmp_path / "close.py", f"import os\nos.close({writer})\nos.close(1)\nos.read(0, 1)")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [writer]}
    with subprocess.Popen([*UNSTALL, "run", "close.py"], cwd=tmp_path, **pipes) as job, open(reader, "rb") as extra:
        os.close(writer)
        for pipe in (extra, job.stdout):
            assert select.select([pipe], [], [], 60)[0] and pipe.read() == b""
    assert job.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE, signal.SIGSEGV, signal.SIGXFSZ, signal.SIGRTMIN + 3])
def test_unstall_dies_of_the_signal_that_ended_the_program(tmp_path, number):
    done = cli("run", "--", "sh", "-c", f"ulimit -c 0; kill -{+number} $$", cwd=tmp_path)
    assert done.returncode == -number and "Recorded." in done.stderr


def test_a_report_that_cannot_be_written_leaves_the_status(tmp_path):
    with open("/dev/full", "w") as full:
        assert subprocess.run([*UNSTALL, "run", "--", "sh", "-c", "exit 7"], cwd=tmp_path, stderr=full).returncode == 7


SLOW_REPORT = """
    import os, sys
    from unstall.cli import main, screen
    screen.show = lambda *_: (open("reporting", "w"), os.read(waits, 1), print("the report", file=sys.stderr))
    waits = os.dup(0)
    main()
"""


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("kill -USR2 $$", -signal.SIGUSR2)])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_signal_during_the_report_leaves_the_status(tmp_path, number, ending, status):
    command = [sys.executable, write(tmp_path / "slow.py", SLOW_REPORT), "run", "--", "sh", "-c", ending]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        wait_until((tmp_path / "reporting").exists)
        job.send_signal(number)
        if number == signal.SIGINT:
            job.wait(60)
        shown = job.communicate()[1]
    assert (job.returncode, "the report" in shown) == (status, number != signal.SIGINT)


@pytest.mark.parametrize("limit", [0, 100, 1024])
@pytest.mark.parametrize("options", [[], ["--io"]], ids=["plain", "io"])
def test_the_program_runs_under_any_file_size_limit(run_source, limit, options):
    outcome = run_source(
        "import sys, unstall; print(sum(unstall.watch(range(2000)))); sys.exit(7)",
        options=options,
        status=7,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert outcome.printed == 1_999_000
    assert outcome.stderr.count("unstall: warning") == 1 and "Traceback" not in outcome.stderr


LAUNCHES_TWICE = """
    import os, pathlib, signal, threading
    from unstall.capture.launcher import launch
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), os.listdir("/dev/fd"), threading.active_count()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    before = state()
    for _ in range(2):
        print(launch.launch(["sh", "-c", "kill -USR1 $PPID; exec sleep 60"], pathlib.Path.cwd()), state() == before)
"""


def test_a_process_with_threads_relays_and_then_gets_its_signals_back(tmp_path):
    command = [sys.executable, write(tmp_path / "twice.py", LAUNCHES_TWICE)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == f"{-signal.SIGUSR1} True\n" * 2
