"""The HTML report's size, and its time to write and to open, beside `--json` and an empty page."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ROOT, UNSTALL, print_table

sys.path.extend([str(ROOT / "tests"), str(ROOT / "tests" / "report")])
import html_runs

# Ranks, workers of each, and batches in all.
SHAPES = ((1, 0, 1000), (1, 0, 1_000_000), (1, 8, 1_000_000), (64, 8, 1_000_000))
PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now()))))"
ZOOM = "(() => { const start = performance.now(); timelines[0].zoom(0.9); return performance.now() - start; })()"


def seconds(*words: object) -> str:
    start = time.perf_counter()
    subprocess.run([*UNSTALL, "report", *map(str, words)], capture_output=True, check=True)
    return f"{time.perf_counter() - start:.1f} s"


def in_browser(browser: object, path: Path, expression: str) -> str:
    """Return the median time that the expression gives on five fresh pages."""
    times = []
    for _ in range(5):
        with html_runs.opened(browser, path) as page:
            times.append(page.evaluate(expression))
    return f"{statistics.median(times):.0f} ms"


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as scratch, html_runs.browser() as browser:
        page, empty = Path(scratch, "page.html"), Path(scratch, "empty.html")
        empty.write_text("<!doctype html>")
        for number, (ranks, workers, batches) in enumerate(SHAPES):
            folder = Path(scratch, str(number))
            for rank in range(ranks):
                html_runs.plant(folder, batches // ranks, {700: 40}, rank=rank, workers=workers)
            making = seconds(folder, "--html", page), seconds(folder, "--json")
            opening = (in_browser(browser, *asked) for asked in ((page, PAINTED), (empty, PAINTED), (page, ZOOM)))
            rows.append(
                [f"{batches:,}", f"{ranks} x {workers}", f"{page.stat().st_size / 1e6:.2f} MB", *making, *opening]
            )
    print_table(["batches", "ranks x workers", "size", "--html", "--json", "opens in", "empty page", "a zoom"], rows)
