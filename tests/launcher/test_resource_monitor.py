"""The readings of a process tree and of its machine, on planted values and on one real tree."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pytest import approx

from unstall.capture.launcher import liveness, manifest
from unstall.capture.launcher.resources import machine, process_tree
from unstall.capture.launcher.resources.monitor import PRECISE_PACE, RUN_PACE, ResourceMonitor
from unstall.capture.launcher.resources.monitor_client import start_monitor_process
from unstall.capture.launcher.resources.process_memory import MemoryCounters, PageTotals
from unstall.capture.launcher.resources.process_tree import PreciseTreeMeter, TreeMeter, TreeUsage
from unstall.capture.session import Session
from unstall.runfile.codes import UNKNOWN
from unstall.runfile.stream_reader import StreamReader

MB = 1_000_000
# Linux gives no process a pid this high, so no file under /proc exists for the fake ones.
ROOT, CHILD, OTHER = range(1 << 23, (1 << 23) + 3)


@dataclass
class FakeProcess:
    anonymous: int
    parent: int = 0
    high_water: int = 0
    proportional: int = 0
    private: int = 0
    command: str = "train"
    hides_io: bool = False

    def cmdline(self):
        return [self.command]

    def memory_info(self):
        return SimpleNamespace(rss=self.anonymous)

    def cpu_times(self):
        return SimpleNamespace(user=1, system=2, children_user=4, children_system=8)

    def io_counters(self):
        if self.hides_io:
            raise psutil.AccessDenied
        return SimpleNamespace(read_chars=70, read_bytes=5)


@pytest.fixture
def tree(monkeypatch):
    """Return a table of fake processes with a clock. A reading of PSS costs 1 ms, and is counted."""
    fake = SimpleNamespace(processes={ROOT: FakeProcess(100, proportional=100, private=100)}, now=1000.0, cpu=0.0)

    def read_counters(pid):
        process = fake.processes[pid]
        return MemoryCounters(process.anonymous, process.anonymous, max(process.high_water, process.anonymous), 0)

    def read_pages(pid):
        process = fake.processes[pid]
        fake.cpu += 0.001 if pid == ROOT else 0
        return PageTotals(process.anonymous, process.anonymous, process.proportional, process.private)

    def list_children(pid):
        return [child for child, process in fake.processes.items() if process.parent == pid]

    errors = {"Error": psutil.Error, "AccessDenied": psutil.AccessDenied}
    monkeypatch.setattr(
        process_tree, "psutil", SimpleNamespace(Process=fake.processes.__getitem__, LINUX=True, **errors)
    )
    monkeypatch.setattr(process_tree, "time", SimpleNamespace(monotonic=lambda: fake.now, thread_time=lambda: fake.cpu))
    monkeypatch.setattr(process_tree, "read_memory_counters", read_counters)
    monkeypatch.setattr(process_tree, "read_page_totals", read_pages)
    monkeypatch.setattr(process_tree, "_list_children", list_children)
    return fake


def test_between_readings_of_pss_a_fork_counts_only_what_it_adds(tree):
    meter = TreeMeter(ROOT)
    assert meter.read() == TreeUsage(memory=100, peak=100, cpu_ns=15 * 10**9, read=70, storage_read=5, processes=1)
    tree.processes |= {CHILD: FakeProcess(130, ROOT), OTHER: FakeProcess(20, CHILD, command="helper")}
    assert meter.read() == TreeUsage(memory=150, peak=150, cpu_ns=45 * 10**9, read=210, storage_read=15, processes=3)
    tree.processes[CHILD].anonymous += 7
    tree.processes[OTHER].hides_io = True
    usage = meter.read()
    assert (usage.memory, usage.read, usage.storage_read) == (157, UNKNOWN, UNKNOWN)
    del tree.processes[CHILD], tree.processes[OTHER]
    assert meter.read().memory == 100 and meter.is_alive
    del tree.processes[ROOT]
    assert meter.read() is None and not meter.is_alive


def test_a_spike_between_two_readings_counts_once(tree):
    meter = TreeMeter(ROOT)
    meter.read()
    tree.processes[ROOT].high_water = 160
    assert [meter.read().peak, meter.read().peak] == [160, 100]
    assert [meter.estimate_final_peak(160), meter.estimate_final_peak(190)] == [None, 190]


@pytest.mark.parametrize(
    ("meter_class", "growth", "due_after"), [(TreeMeter, 9, 2), (TreeMeter, 11, 0.1), (PreciseTreeMeter, 0, 0.1)]
)
def test_pss_is_read_within_its_budget_and_sooner_after_a_change(tree, meter_class, growth, due_after):
    meter = meter_class(ROOT)
    meter.read()
    assert [meter.take_pss_seconds(), meter.take_pss_seconds()] == [approx(0.001), 0]
    tree.processes[ROOT].anonymous += growth
    tree.processes[ROOT].proportional = 60
    tree.now += 0.9 * due_after
    assert meter.read().memory == 100 + growth
    tree.now += 0.2 * due_after
    assert meter.read().memory == 60
    tree.processes[ROOT].proportional = 40
    assert meter.read(exact=True).memory == 40


def test_workers_that_exit_together_add_up_until_the_next_reading(tree):
    meter = PreciseTreeMeter(ROOT)
    meter.read()
    tree.processes[CHILD] = FakeProcess(110, ROOT)
    meter.read()
    meter.add_exit_report(CHILD, private=30, spike=5)
    meter.add_exit_report(OTHER, private=40, spike=2)
    del tree.processes[CHILD]
    assert [(usage.memory, usage.peak) for usage in (meter.read(), meter.read())] == [(100, 175), (100, 100)]


@pytest.mark.parametrize(
    ("pace", "reading_seconds", "run_seconds", "interval"),
    [
        (RUN_PACE, 0.0005, 100, 1),
        (RUN_PACE, 0.0005, 1.5, 0.5),
        (RUN_PACE, 0.00001, 100, 0.1),
        (RUN_PACE, 1, 100, 2),
        (PRECISE_PACE, 0.001, 100, 0.1),
        (PRECISE_PACE, 0, 100, 0.02),
        (PRECISE_PACE, 1, 100, 0.5),
    ],
)
def test_the_interval_follows_the_cost_of_a_reading(pace, reading_seconds, run_seconds, interval):
    assert pace.interval(reading_seconds, run_seconds) == approx(interval)


SHARES_SPIKES_AND_QUEUES = """
import os, sys
def pause():
    print(flush=True)
    sys.stdin.readline()
pause()
held, (reader, writer) = bytearray(b"x") * 60_000_000, os.pipe()
for _ in range(2):
    if not os.fork():
        os.close(writer), os.read(reader, 1), os._exit(0)
pause()
len(bytearray(b"x") * 40_000_000)
pause()
queued = os.memfd_create("batch")
os.posix_fallocate(queued, 0, 20_000_000)
pause()
"""


def test_a_real_tree_counts_shared_pages_once_a_spike_and_a_queued_batch():
    command = [sys.executable, "-I", "-S", "-c", SHARES_SPIKES_AND_QUEUES]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as program:
        meter, readings = PreciseTreeMeter(program.pid), []
        for _ in range(4):
            program.stdout.readline()
            readings.append(meter.read(exact=True))
            program.stdin.write(b"\n")
    idle, shared, spiked, queued = readings
    assert (idle.processes, shared.processes) == (1, 3)
    assert shared.memory - idle.memory == approx(62 * MB, abs=8 * MB)
    assert spiked.peak - spiked.memory == approx(40 * MB, abs=3 * MB)
    assert queued.memory - spiked.memory == approx(20 * MB, abs=4 * MB) and queued.peak - queued.memory < 3 * MB


def test_memory_that_is_freed_during_a_reading_is_not_counted_twice():
    source = "print(flush=True); input()\nwhile True: bytearray(b'x') * 40_000_000"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        try:
            program.stdout.readline()
            meter = PreciseTreeMeter(program.pid)
            idle = meter.read(exact=True).memory
            program.stdin.write(b"\n")
            program.stdin.flush()
            peak = max(meter.read(exact=True).peak for _ in range(500))
        finally:
            program.kill()
    assert peak - idle < 44 * MB


def read_system_stream(folder):
    [path] = folder.glob("system-*")
    return StreamReader(path).read()


def test_the_monitor_process_answers_and_ends_its_stream(tmp_path):
    task = '{"job": "j", "restart": "1", "counts_restarts": true, "command": "train"}'
    with start_monitor_process(tmp_path, "", os.getpid(), precise=True, task=task) as monitor:
        before = read_system_stream(tmp_path)
        monitor.take_reading()
        assert len(read_system_stream(tmp_path).usage) > len(before.usage) and before.end is None
    stream = read_system_stream(tmp_path)
    assert (stream.task.restart, stream.setup.cores) == ("1", tuple(sorted(os.sched_getaffinity(0))))
    assert stream.end is not None and stream.usage["memory"].min() > MB and len(stream.machine) == len(stream.usage)


def test_the_system_stream_says_whether_any_process_stopped_recording(tmp_path):
    with liveness.hold_lease() as lease:
        assert not liveness.lease_shows_failure(lease)
        Session(str(tmp_path), lease).fail(ValueError("planted"))
        ResourceMonitor(str(tmp_path), lease, os.getpid()).close(-9, "SIGKILL")
    end = read_system_stream(tmp_path).end
    assert (end.status, end.error, end.recording_failed, os.path.exists(lease)) == (-9, "SIGKILL", True, False)


PROC_STAT = "cpu 9 9 9 9 9 9 9 9 9 9\ncpu0 1 2 4 999 999 8 16 32 999 999\ncpu1 999 0 0 0 0 0 0 0 0 0\nintr 5"
CGROUP_2 = {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "150000 100000", "cpu.max": "4 1", "memory.max": "4096"}
CGROUP_1 = {
    "cpu/pod/job/cpu.cfs_quota_us": "-1",
    "cpu/pod/job/cpu.cfs_period_us": "50000",
    "cpu/pod/cpu.cfs_quota_us": "75000",
    "cpu/pod/cpu.cfs_period_us": "50000",
    "memory/memory.limit_in_bytes": "4096",
}


@pytest.mark.parametrize(
    ("membership", "files", "group"),
    [("0::/pod/job", CGROUP_2, "pod"), ("4:cpu,cpuacct:/pod/job\n3:memory:/pod/job", CGROUP_1, "cpu/pod")],
    ids=["version 2", "version 1"],
)
def test_the_tightest_control_group_and_only_our_own_cores_count(monkeypatch, membership, files, group):
    files = {**files, f"{group}/cpu.stat": "usage_usec 9\nnr_periods 40\nnr_throttled 30"}
    system = {Path("/sys/fs/cgroup", name): text for name, text in files.items()}
    system |= {Path("/proc/self/cgroup"): membership, Path("/proc/stat"): PROC_STAT}
    monkeypatch.setattr(machine, "read_system_file", lambda path: system.get(path, ""))
    monkeypatch.setattr(machine, "allowed_cores", lambda: {0})
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=10, f_bfree=7, f_frsize=100))
    assert machine.MachineMeter().read() == (63 * 10**9 // os.sysconf("SC_CLK_TCK"), 40, 30, 300, 1000)
    described = manifest.build_manifest(["train"])
    assert (described.cores, described.cpu_limit, described.memory_limit_bytes) == (1, 1.5, 4096)


def test_a_manifest_masks_and_bounds_the_users_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["--token", "abc", "a " * 900, *["1"] * 600]
    described = manifest.build_manifest(command, ["get_batch"], "https://me:abc@host", {"token": "abc"})
    assert (len(described.command), described.command[:3]) == (500, ("--token", "***", "a " * 500))
    assert described == replace(
        described, sources=("get_batch",), scenario="https://***@host", tags={"token": "***"}, git_commit=None, io=False
    )


def test_a_spike_before_a_new_process_s_first_reading_is_in_the_peak():
    source = """
import os, sys
input()
if not os.fork():
    b"x" * 100_000_000
    print("freed", flush=True)
    sys.stdin.read()
    os._exit(0)
os.wait()
"""
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        meter = TreeMeter(program.pid)
        meter.read()
        program.stdin.write(b"\n")
        program.stdin.flush()
        program.stdout.readline()
        usage = meter.read()
    assert usage.memory < 50e6 and 95e6 < usage.peak < 150e6
