"""Long planted runs, and a browser that notes all that a page should not do. The benchmark uses them too."""

import contextlib
import shutil

import numpy as np
from synthetic import MS, Synthetic

from unstall.runfile import layout
from unstall.runfile.codes import CallKind
from unstall.runfile.writer import StreamWriter

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def plant(folder, batches, spikes=(), *, rank=0, workers=0, name="Images"):
    """Waits of 0.5 to 1.5 ms and steps of 4 ms. `spikes` maps a batch's number, from 1, to its wait in milliseconds."""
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
    """Fails at the end if the page logged anything, raised, or asked for anything but itself."""
    page, wrongs = launched.new_page(offline=True, **options), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: wrongs.append(message.text))
    page.on("pageerror", lambda error: wrongs.append(str(error)))
    page.on("request", lambda request: request.url == path.as_uri() or wrongs.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not wrongs, wrongs
