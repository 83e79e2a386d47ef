"""Make an emulation's loaders sources of the run, like a program's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from unstall.capture import session, workers
from unstall.capture.epochs import Epoch
from unstall.capture.feeds import Feed
from unstall.capture.sampler.account import Account
from unstall.emulate.loaders.share import Loader, Share
from unstall.runfile.events import EMULATED


class Recorded:
    """A loader whose epochs are timed, if this process records."""

    def __init__(self, loader: Loader, share: Share) -> None:
        self._loader = loader
        self._feed = _feed(share)

    def epoch(self, number: int) -> Iterator[int]:
        """See `share.Loader`."""
        if self._feed is None or self._feed.recorder.closed:
            return self._loader.epoch(number)
        epoch = Epoch(self._feed, next)
        return map(epoch.pull, repeat(epoch.open(self._loader.epoch, number)))

    def close(self) -> None:
        """End the workers."""
        self._loader.close()


@session.guarded
def _feed(share: Share) -> Feed | None:
    if (recorder := session.recorder()) is None:
        return None
    workload, batch = share.workload, share.workload.reader.batch(share.split)
    feed = Feed(
        recorder,
        rank=share.rank,
        key=f"{EMULATED}{share.split}",
        name=f"{workload.model.name} {share.split}",
        role="train" if share.split == "train" else "eval",
        library={"pytorch": "torch", "tensorflow": "tensorflow"}.get(workload.reader.data_loader),
        shuffled=share.order().is_shuffled,
        batch_size=batch,
        num_workers=share.workers if workload.reader.data_loader != "tensorflow" else None,
        prefetch_factor=share.depth if share.workers else None,
        persistent_workers=True,
        iterable=False,
    )
    feed.count_fn, feed.account.has_workers = lambda _: batch, bool(share.workers)
    return feed


def starting_worker(number: int, count: int) -> contextlib.AbstractContextManager[None]:
    """The process that the block starts is recorded as a worker of the loader that this thread is in."""

    def plan(_: object) -> tuple[Account, dict[str, Any]] | None:
        account = recorder.lanes.local.lane.account if (recorder := session.recorder()) else None
        fields = {"adapter": workers.__name__, "worker": number, "workers": count, "path": ()}
        return None if account is None else (account, fields)

    workers.hook_processes()
    return workers.planned(plan)
