"""Peak memory against a known allocation that forked workers share, beside RSS and PSS polled every 0.2 s."""

import contextlib
import statistics
import tempfile
import threading
from pathlib import Path

import psutil
import tunable
from common import print_table
from loaders import MB

import unstall

FACTORY = f"{Path(tunable.__file__)}:shared"
REPEATS = 3
CASES = [(2000, 2, 0), (2000, 4, 0), (500, 2, 0), (0, 0, 30), (0, 2, 30)]


def with_unstall(mb: int, workers: int, spike_mb: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"mb": mb, "num_workers": workers, "spike_mb": spike_mb}
        result = unstall.bench(FACTORY, arguments=arguments, repeat=REPEATS, folder=folder, progress=False)
    return result.loaders[0].peak_memory_bytes / MB


def polled(*arguments: int) -> tuple[float, float]:
    """Return the peaks of the tree's summed RSS and PSS in MB, polled as scspeedtest polls the latter."""
    own, peaks, done = psutil.Process(), [(0, 0)], threading.Event()
    before = own.memory_full_info()

    def poll() -> None:
        while not done.wait(0.2):
            with contextlib.suppress(psutil.Error):
                infos = [process.memory_full_info() for process in (own, *own.children())]
                peaks.append((sum(i.rss for i in infos) - before.rss, sum(i.pss for i in infos) - before.pss))

    (thread := threading.Thread(target=poll)).start()
    for _ in tunable.shared(*arguments):
        pass
    done.set()
    thread.join()
    return max(rss for rss, _ in peaks) / MB, max(pss for _, pss in peaks) / MB


def main() -> None:
    rows, idle = [], {}
    for mb, workers, spike_mb in CASES:
        # The workers themselves take real memory too, so the same loader without the allocation is taken off.
        if workers not in idle:
            idle[workers] = (with_unstall(0, workers, 0), polled(0, workers, 0)[1])
        ours, known = with_unstall(mb, workers, spike_mb), mb + spike_mb
        rss, pss = map(statistics.median, zip(*(polled(mb, workers, spike_mb) for _ in range(REPEATS)), strict=True))
        cells = (ours, ours - idle[workers][0], pss - idle[workers][1], rss)
        case = f"{mb} MB shared" if mb else f"{spike_mb} MB for 20 ms"
        rows.append([f"{case}, {workers} workers", *(f"{cell:,.0f} ({cell / known - 1:+.0%})" for cell in cells)])
    print_table(["planted", "unstall", "less idle workers", "polled PSS, less idle", "polled RSS"], rows)


if __name__ == "__main__":
    main()
