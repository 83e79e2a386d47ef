"""Signals, descriptors and the exit status under `unstall run` are as they are without it."""

import contextlib
import os
import pty
import resource
import select
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
from launching import quiet_run_command, run_quietly
from support import cli, wait_until, write

import unstall
from unstall.capture.launcher import signal_relay
from unstall.capture.launcher.signals import CATCHABLE, STOPS, signal_name

# Signals are forwarded in order, so one of these two arrives after any earlier signal that came twice.
BARRIER, QUIT = signal.SIGRTMAX - 1, signal.SIGRTMAX
LISTENER = """
    import os, signal, sys
    heard = signal.valid_signals() - ({signal.SIGTSTP} if "stoppable" in sys.argv else set())
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    if "own-group" in sys.argv:
        os.setpgrp()
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(heard)) != signal.SIGRTMAX:
        print(+number, flush=True)
"""
# On a busy machine the test itself can be slow to get from unstall to the witnesses.
PATIENT_RELAY = "from unstall.capture.launcher import signal_relay; signal_relay._SPREAD_SECONDS = 0.5"


class Job:
    """An `unstall run` of the listener, as the leader of a process group, as a shell starts it."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.program = psutil.Process(self.read_number())
        self.members = [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        self.helpers = [member for member in self.members[1:] if member != self.program]
        self.found_by_pkill = [member for member in self.members if "listen.py" in member.cmdline()]

    def read_number(self):
        assert select.select([self.process.stdout], [], [], 60)[0], "waited in vain"
        return int(self.process.stdout.readline())

    def to_unstall(self, number):
        os.kill(self.pid, number)

    def to_group(self, number):
        os.killpg(self.pid, number)

    def to_each(self, number):
        for member in self.members:
            os.kill(member.pid, number)

    def to_each_backwards(self, number):
        for member in reversed(self.members):
            os.kill(member.pid, number)

    def by_command_line(self, number):
        for member in self.found_by_pkill:
            os.kill(member.pid, number)

    def received(self):
        """Return the signals that the program has received since the last call."""
        self.to_unstall(BARRIER)
        return list(iter(self.read_number, BARRIER))

    def finish(self):
        """End the program, and return the signals that it received and that were not read yet."""
        self.to_unstall(QUIT)
        output, self.stderr = self.process.communicate(timeout=60)
        assert self.process.returncode == 0, self.stderr
        return [int(word) for word in output.split()]


@pytest.fixture
def start(tmp_path):
    write(tmp_path / "listen.py", LISTENER)
    processes = []

    def start_job(*arguments, options=(), before=lambda: None, setup=""):
        process = subprocess.Popen(
            [*quiet_run_command(setup), *options, "listen.py", *arguments],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            preexec_fn=lambda: (os.setpgrp(), before()),
        )
        processes.append(process)
        return Job(process)

    yield start_job
    for process in processes:
        with process, contextlib.suppress(psutil.Error):
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()


@pytest.mark.parametrize("arguments", [[], ["own-group"]], ids=["in the group", "in its own group"])
@pytest.mark.parametrize(
    ("senders", "setup"),
    [
        pytest.param([Job.to_unstall, Job.to_group, Job.to_each_backwards], "", id="at once"),
        pytest.param([Job.to_each, Job.by_command_line], PATIENT_RELAY, id="unstall first", marks=pytest.mark.slow),
    ],
)
def test_every_catchable_signal_arrives_once(start, senders, setup, arguments):
    job = start(*arguments, setup=setup)
    for send in senders:
        # A SIGCONT and a stop cancel each other while they are pending, so they go in separate rounds.
        for numbers in (CATCHABLE - STOPS - {BARRIER, QUIT}, STOPS):
            for number in numbers:
                send(job, number)
            assert Counter(job.received()) == Counter(numbers), send
    assert job.finish() == []


def test_real_time_signals_are_counted_whichever_way_they_come(start):
    job = start(setup=PATIENT_RELAY)
    for send in [Job.to_unstall, Job.to_group, Job.to_each, Job.to_each_backwards, Job.by_command_line] * 20:
        send(job, signal.SIGRTMIN)
    assert job.finish() == [signal.SIGRTMIN] * 100


def test_an_earlier_signal_or_a_broken_witness_hides_no_signal(start):
    job = start()
    for send in [Job.to_group, Job.to_unstall]:
        send(job, signal.SIGUSR1)
        assert job.received() == [signal.SIGUSR1]
    first, second = job.helpers
    first.kill()
    second.suspend()
    job.to_unstall(signal.SIGTERM)
    assert job.finish() == [signal.SIGTERM]


def test_a_witness_counts_each_signal_once_and_forgets_it_at_the_second_pause():
    witness = signal_relay._Witness([], own_group=True)

    def signal_and_pause(pauses):
        witness.catch_up()
        witness._process.send_signal(signal.SIGUSR1)
        witness.catch_up()
        for _ in range(pauses):
            witness.forget_old_signals()
        return [witness.consume(number) for number in (signal.SIGUSR2, signal.SIGUSR1, signal.SIGUSR1)]

    try:
        assert [signal_and_pause(pauses) for pauses in (0, 1)] == [[False, True, False]] * 2
        assert signal_and_pause(2) == [False] * 3
    finally:
        witness.kill()
        witness.close()


def test_a_signal_that_missed_unstall_does_not_hide_a_later_one(start):
    reports_pauses = """
from unstall.capture.launcher import signal_relay
forget = signal_relay._Witness.forget_old_signals
signal_relay._Witness.forget_old_signals = lambda witness: (forget(witness), open("pauses", "a").write("."))
signal_relay._IDLE_SECONDS = 0.02
"""
    job = start(setup=reports_pauses)
    pauses = os.path.join(job.program.cwd(), "pauses")
    for member in job.members[1:]:
        member.send_signal(signal.SIGUSR1)
    assert job.received() == [signal.SIGUSR1]
    with open(pauses, "w"):
        wait_until(lambda: os.path.getsize(pauses) >= 6)
    job.to_unstall(signal.SIGUSR1)
    assert job.finish() == [signal.SIGUSR1]


def test_the_witnesses_end_if_unstall_is_killed(start):
    job = start()
    job.process.kill()
    job.program.kill()

    def has_ended(witness):
        with contextlib.suppress(psutil.NoSuchProcess):
            witness.send_signal(signal.SIGHUP)
            return witness.status() == psutil.STATUS_ZOMBIE
        return True

    assert len(job.helpers) == 2
    wait_until(lambda: all(map(has_ended, job.helpers)))


def test_the_program_runs_if_the_witnesses_cannot_start(tmp_path):
    outcome = run_quietly(tmp_path, "--", "sh", "-c", "exit 7", status=7, setup="sys.executable = '/no/python'")
    assert outcome.report.exit_status == 7


def test_the_live_view_outlives_a_signal_to_the_job(start):
    job = start(options=["--live"])
    job.to_group(signal.SIGALRM)
    assert job.received() == [signal.SIGALRM]
    assert len(job.helpers) == 3 and psutil.STATUS_ZOMBIE not in [member.status() for member in job.members]
    assert job.finish() == []


def test_the_job_stops_and_continues_as_one(start):
    job = start("stoppable")
    for stop in (Job.to_unstall, Job.to_group):
        for resume in (Job.to_unstall, Job.to_group, Job.to_each_backwards):
            stop(job, signal.SIGTSTP)
            assert os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
            assert job.program.status() == psutil.STATUS_STOPPED
            resume(job, signal.SIGCONT)
            assert job.received() == [signal.SIGCONT], (stop, resume)

    # A signal to the stopped job arrives once, however long the witnesses are ahead of unstall.
    job.to_group(signal.SIGTSTP)
    os.waitpid(job.pid, os.WUNTRACED)
    job.to_group(signal.SIGTERM)
    time.sleep(0.6)
    job.to_group(signal.SIGCONT)
    assert job.received() == [signal.SIGTERM, signal.SIGCONT]

    # Stopping the program alone does not stop unstall.
    job.program.suspend()
    wait_until(lambda: job.program.status() == psutil.STATUS_STOPPED)
    job.program.resume()
    assert job.finish() == [signal.SIGCONT]


def test_a_quick_stop_and_continue_leave_the_job_running(start):
    job = start("stoppable")
    pairs = [(Job.to_group, Job.to_unstall), (Job.to_group, Job.to_group), (Job.to_unstall, Job.to_group)]
    for pause in range(30):
        for stop, resume in pairs:
            stop(job, signal.SIGTSTP)
            time.sleep(pause / 10_000)
            resume(job, signal.SIGCONT)
    assert set(job.finish()) == {signal.SIGCONT}


def test_a_signal_that_came_early_or_was_ignored_reaches_a_program_that_wants_it(start):
    def ignore_one_and_send_another():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        subprocess.run(["sh", "-c", f"kill -USR1 -{os.getpid()}"], check=True)

    job = start(before=ignore_one_and_send_another)
    assert job.received() == [signal.SIGUSR1]
    job.to_unstall(signal.SIGHUP)
    assert job.finish() == [signal.SIGHUP]


def test_a_signal_to_the_group_in_the_programs_first_moment_arrives_once(tmp_path):
    script = "trap 'echo got' USR1; trap 'exit 0' USR2; kill -USR1 0; kill -USR2 $PPID; while :; do sleep 0.02; done"
    assert run_quietly(tmp_path, "--", "sh", "-c", script, start_new_session=True).stdout == "got\n"


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_ctrl_c_on_a_terminal_arrives_once_and_is_stored_as_the_cause_of_a_failure(tmp_path):
    counts_interrupts = """
        import pathlib, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pathlib.Path("ready").touch()
        count = 10
        while signal.sigwait(signal.valid_signals()) == signal.SIGINT:
            count += 1
            pathlib.Path("interrupted").touch()
        sys.exit(count)
    """
    write(tmp_path / "count.py", counts_interrupts)
    pid, terminal = pty.fork()
    if pid == 0:
        os.chdir(tmp_path)
        os.execv(sys.executable, [*quiet_run_command(), "-o", "run", "count.py"])
    wait_until((tmp_path / "ready").exists)
    os.write(terminal, b"\x03")
    wait_until((tmp_path / "interrupted").exists)
    os.kill(pid, QUIT)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 11
    os.close(terminal)
    assert b'"error":"SIGINT"' in next(tmp_path.glob("run/system-*")).read_bytes()


def test_unstalls_own_failed_writes_send_the_program_nothing(start):
    job = start()
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (0, 0))
    time.sleep(0.3)  # the monitor tries to write meanwhile, and gives up only at the end
    assert job.finish() == [] and b"File too large" in job.stderr


def ignore_and_block():
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGTSTP, signal.SIGRTMIN):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGCHLD, QUIT])


SHOWS_SIGNALS, SHOWS_DESCRIPTORS = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"], ["ls", "/proc/self/fd"]


@pytest.mark.parametrize(
    ("command", "before"),
    [
        (SHOWS_SIGNALS, None),
        (SHOWS_SIGNALS, ignore_and_block),
        (SHOWS_DESCRIPTORS, lambda: os.close(0)),
        (SHOWS_DESCRIPTORS, lambda: os.close(2)),
    ],
    ids=["default signals", "ignored and blocked signals", "no stdin", "no stderr"],
)
def test_the_program_inherits_what_unstall_inherited(tmp_path, command, before):
    with open(os.devnull) as extra:
        options = {"preexec_fn": before, "pass_fds": [extra.fileno()]}
        plain = subprocess.run(command, capture_output=True, text=True, check=True, **options)
        assert run_quietly(tmp_path, "--", *command, **options).stdout == plain.stdout


def test_a_pipe_ends_when_the_program_closes_it(tmp_path):
    reader, writer = os.pipe()
    write(tmp_path / "close.py", f"import os\nos.close({writer})\nos.close(1)\nos.read(0, 1)")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [writer]}
    with (
        subprocess.Popen([*quiet_run_command(), "close.py"], cwd=tmp_path, **pipes) as job,
        open(reader, "rb") as extra,
    ):
        os.close(writer)
        for pipe in (extra, job.stdout):
            assert select.select([pipe], [], [], 60)[0] and pipe.read() == b""
    assert job.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGSEGV, signal.SIGRTMIN + 3])
def test_unstall_dies_of_the_signal_that_ended_the_program(tmp_path, number):
    outcome = run_quietly(tmp_path, "--", "sh", "-c", f"ulimit -c 0; kill -{+number} $$", status=-number)
    assert outcome.report.exit_status == -number


def test_an_interrupted_program_gets_its_report(tmp_path):
    done = cli("run", "-o", "run", "--", "sh", "-c", "kill -INT $$", cwd=tmp_path)
    assert done.returncode == -signal.SIGINT and "Recorded." in done.stderr
    assert not unstall.load(tmp_path / "run").complete


def test_signals_have_names():
    assert [signal_name(9), signal_name(signal.SIGRTMIN + 3)] == ["SIGKILL", f"signal {signal.SIGRTMIN + 3}"]


SLOW_REPORT = """
import os
from unstall.capture.launcher import signal_relay
signal_relay._REPORT_GRACE_SECONDS, stdin = 0.01, os.dup(0)
def print_report(folder):
    open("reporting", "w"), os.read(stdin, 1), print("the report", file=sys.stderr)
sys.modules["unstall.cli.run"]._print_report = print_report
"""


@pytest.mark.parametrize(
    ("number", "ending", "status"),
    [(signal.SIGUSR1, "exit 7", 7), (signal.SIGINT, "exit 7", 7), (signal.SIGTERM, "kill -USR2 $$", -signal.SIGUSR2)],
)
def test_a_signal_during_the_report_leaves_the_status(tmp_path, number, ending, status):
    command = [*quiet_run_command(SLOW_REPORT), "--", "sh", "-c", ending]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        wait_until((tmp_path / "reporting").exists)
        job.send_signal(number)
        if number != signal.SIGUSR1:
            job.wait(60)
        _, stderr = job.communicate()
    assert (job.returncode, "the report" in stderr) == (status, number == signal.SIGUSR1)


LAUNCHES_TWICE = """
    import os, pathlib, signal, threading
    from unstall.capture.launcher.launch import run_program
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), os.listdir("/dev/fd"), threading.active_count()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    before = state()
    for _ in range(2):
        print(run_program(["sh", "-c", "kill -USR1 $PPID; exec sleep 60"], pathlib.Path.cwd()), state() == before)
"""


def test_a_process_with_threads_relays_and_then_gets_its_signals_back(tmp_path):
    command = [sys.executable, write(tmp_path / "twice.py", LAUNCHES_TWICE)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == f"{-signal.SIGUSR1} True\n" * 2
