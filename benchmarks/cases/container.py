"""Run a command as a container would limit it. Start this under `unshare -rm`, so that its mounts are its own.

container.py shm COMMAND...           /dev/shm has 64 MB.
container.py quota CORES COMMAND...   A stand-in for a control group, since making a real one needs privileges: the
                                      files are a control group's, and workers are stopped when the quota runs out.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

PERIOD = 0.1
GROUP = Path("/sys/fs/cgroup")


def mount(place, size):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", place], check=True)


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def cpu_seconds(processes):
    try:
        return sum(int(Path(f"/proc/{p.pid}/schedstat").read_text().split()[0]) for p in processes) / 1e9
    except (OSError, IndexError):
        return 0


def throttle(program, cores):
    periods = throttled = 0
    while program.poll() is None:
        end, workers = time.monotonic() + PERIOD, []
        with contextlib.suppress(psutil.Error):
            workers = [worker for child in program.children() for worker in child.children()]
        before, stopped = cpu_seconds(workers), False
        while not stopped and time.monotonic() < end:
            time.sleep(0.005)
            stopped = cpu_seconds(workers) - before > cores * PERIOD
        send(workers if stopped else [], signal.SIGSTOP)
        time.sleep(max(end - time.monotonic(), 0))
        send(workers, signal.SIGCONT)
        periods, throttled = periods + bool(workers), throttled + stopped
        (GROUP / "next").write_text(f"nr_periods {periods}\nnr_throttled {throttled}\n")
        (GROUP / "next").replace(GROUP / "cpu.stat")
    return program.returncode


if sys.argv[1] == "shm":
    mount("/dev/shm", "64m")
    os.execv(sys.argv[2], sys.argv[2:])
mount(GROUP, "1m")
(GROUP / "cpu.max").write_text(f"{round(float(sys.argv[2]) * PERIOD * 1e6)} {round(PERIOD * 1e6)}")
sys.exit(throttle(psutil.Popen(sys.argv[3:]), float(sys.argv[2])))
