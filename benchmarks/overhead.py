"""What unstall and its peers add to a pipeline that never stops loading, each with its defaults.

Machines drift by far more than 1%, so a plain process and a profiled one run at once on one core, in step. The
figure is the extra CPU time per batch over all of a tool's processes and threads, which is the slowdown when no
core is to spare. Each repeat starts a new pair and is one observation. The row "nothing" profiles neither side and
shows the noise, most of which comes from where a process's memory happens to lie; crossover.py removes that too.
"""

import argparse
import contextlib
import os
import queue
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from common import BIN, UNSTALL, added, cpu_seconds, print_table, progress
from workload import PIPELINES, make_photos

WORKLOAD = str(Path(__file__).with_name("workload.py"))
PLAIN = [sys.executable, WORKLOAD]
FREE_PORT = "<a free port>"
TOOLS = {
    "nothing": PLAIN,
    "unstall": [*UNSTALL, "run", WORKLOAD],
    "bare timing wrapper": PLAIN,
    "TraceML": [BIN / "traceml", "run", "--aggregator-port", FREE_PORT, "--master-port", FREE_PORT, WORKLOAD, "--args"],
    "torch.profiler": PLAIN,
    "py-spy": [BIN / "py-spy", "record", "--subprocesses", "-o", "profile.svg", "--", *PLAIN],
    "viztracer": [BIN / "viztracer", "--", WORKLOAD],
}
MAX_AT_ONCE = 2


class Side(NamedTuple):
    """One workload, with whatever processes its tool runs."""

    root: psutil.Process
    connection: socket.socket

    def threads(self) -> list[tuple[int, int]]:
        return [(p.pid, thread.id) for p in [self.root, *self.root.children(recursive=True)] for thread in p.threads()]


def take_turn(sides: list[Side]) -> None:
    for side in sides:
        side.connection.sendall(b"+")
    for side in sides:
        if not side.connection.recv(1):
            sys.exit("A workload ended early. Run its command by hand to see why.")


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextlib.contextmanager
def started(tool: str, pipeline: str, photos: str) -> Iterator[Side]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/turns")
        server.listen()
        server.settimeout(120)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": {**os.environ, "TMPDIR": folder}}
        command = [free_port() if word == FREE_PORT else word for word in TOOLS[tool]]
        root = psutil.Popen([*command, address, pipeline, tool, photos], cwd=folder, **quiet)
        try:
            with server.accept()[0] as connection:
                yield Side(root, connection)
        finally:
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            root.wait()


def measure_pair(
    tool: str, pipeline: str, photos: str, duration: float, cores: queue.Queue[int]
) -> tuple[float, float]:
    """Return the CPU seconds per batch without the tool and with it, leaving out the turn that starts the workers."""
    core = cores.get()
    with started("nothing", pipeline, photos) as plain, started(tool, pipeline, photos) as profiled:
        take_turn([plain, profiled])
        for _, thread in plain.threads() + profiled.threads():
            os.sched_setaffinity(thread, {core})
        before = [cpu_seconds(side.threads()) for side in (plain, profiled)]
        deadline, batches = time.monotonic() + 2 * duration, 0
        while time.monotonic() < deadline:
            take_turn([plain, profiled])
            batches += PIPELINES[pipeline].batches_per_turn
        after = [cpu_seconds(side.threads()) for side in (plain, profiled)]
    cores.put(core)
    return (after[0] - before[0]) / batches, (after[1] - before[1]) / batches


def measure(tool: str, pipeline: str, photos: str, duration: float, repeats: int) -> list[tuple[float, float]]:
    cores: queue.Queue[int] = queue.Queue()
    for core in sorted(os.sched_getaffinity(0))[:MAX_AT_ONCE]:
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        return list(pool.map(lambda _: measure_pair(tool, pipeline, photos, duration, cores), range(max(repeats, 2))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pipelines", nargs="+", choices=PIPELINES, default=[p for p in PIPELINES if p != "jpeg-split"]
    )
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--repeats", type=int, default=6, help="pairs of processes for unstall and for the noise")
    parser.add_argument("--peer-repeats", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=6, help="for each side of a pair")
    parser.add_argument("--peers-with-workers", action="store_true")
    options = parser.parse_args()
    rows = {tool: [tool] for tool in options.tools}
    titles = []
    with tempfile.TemporaryDirectory() as photos:
        make_photos(photos)
        for pipeline in options.pipelines:
            plain_seconds = []
            for tool in options.tools:
                is_peer = tool not in ("nothing", "unstall")
                if is_peer and PIPELINES[pipeline].workers and not options.peers_with_workers:
                    rows[tool].append("not run")
                    continue
                repeats = options.peer_repeats if is_peer else options.repeats
                pairs = measure(tool, pipeline, photos, options.seconds, repeats)
                plain_seconds += [plain for plain, _ in pairs]
                rows[tool].append(added(pipeline, pairs))
                progress(f"{pipeline}, {tool}: {rows[tool][-1]}")
            titles.append(f"{pipeline} ({statistics.mean(plain_seconds) * 1e6:,.0f} µs a batch)")
    print_table(["added by", *titles], list(rows.values()))


if __name__ == "__main__":
    main()
