"""Write long runs, and open pages in a browser that fails on any error. The benchmark uses these too."""

import contextlib
import shutil

import numpy as np
from synthetic import MS, Synthetic

from unstall.runfile import layout
from unstall.runfile.codes import CallKind
from unstall.runfile.writer import StreamWriter

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def plant(folder, batches, spikes=(), *, rank=0, workers=0, name="Images"):
    """Write a run with waits of about 1 ms and steps of 4 ms. `spikes` maps a batch's number, from 1, to its wait."""
    run = Synthetic(folder)
    source, epoch = run.source(name, rank=rank, num_workers=workers), next(run.ids)
    waits = np.random.default_rng(rank).integers(MS // 2, 3 * MS // 2, batches)
    for number, milliseconds in dict(spikes).items():
        waits[number - 1] = milliseconds * MS
    ends = np.cumsum(waits + 4 * MS) - 4 * MS
    run.call(source, epoch, CallKind.OPENED, 0)
    run.writer.add_quick(source, epoch, np.c_[ends - waits, ends, np.full(batches, 4)].ravel().tolist())
    run.now = int(ends[-1]) + 4 * MS
    run.call(source, epoch, CallKind.EXHAUSTED, 0)
    for number in range(workers):
        worker = StreamWriter(str(folder), "worker", consumer=run.writer.name, source=source, worker=number)
        for ticket, end in list(enumerate(ends.tolist()))[number::workers]:
            worker.add(layout.WORK, ticket, 4, max(end - 3 * MS, 0), end, end, end, end, 100)
        worker.event("end", time=run.now)
        worker.flush()
    return run.close()


@contextlib.contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        yield launched
        launched.close()


@contextlib.contextmanager
def opened(launched, path, **options):
    """Open a page, and fail at the end if it logged anything, raised, or asked for anything but itself."""
    page, problems = launched.new_page(offline=True, **options), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not problems, problems
