"""Libraries' wrappers around a DataLoader. The training loop waits on the wrapper, so that is what is timed.

accelerate and timm read one batch ahead, and WebDataset regroups the samples outside its inner loader.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unstall.capture import session
from unstall.capture.epochs import Epoch, timed
from unstall.capture.feeds import Feed, origin_of
from unstall.capture.recorder import Recorder

# By module: each class, and whether it passes the inner loader's batches on one for one.
_WRAPPERS = {
    "accelerate.data_loader": {"DataLoaderShard": True, "DataLoaderDispatcher": False, "SkipDataLoader": True},
    "timm.data.loader": {"PrefetchLoader": True},
    "timm.data.naflex_loader": {"NaFlexPrefetchLoader": True},
    "webdataset.pipeline": {"DataPipeline": False},
}


def adapt(module: ModuleType) -> None:
    """Hook those of the module's wrappers that this version of it has."""
    library = module.__name__.partition(".")[0]
    for name, keeps_batches in _WRAPPERS[module.__name__].items():
        if (wrapper := getattr(module, name, None)) is not None and "__iter__" in vars(wrapper):
            wrapper.__iter__ = _timed_iter(wrapper.__iter__, library, keeps_batches)


def _timed_iter(original: Callable[[Any], Any], library: str, keeps_batches: bool) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def __iter__(self: Any) -> Any:
        epoch = _new_epoch(self, library, keeps_batches)
        return original(self) if epoch is None else timed(epoch.open(original, self), epoch)

    return __iter__


@session.guarded
def _new_epoch(wrapper: Any, library: str, keeps_batches: bool) -> Epoch | None:
    if (recorder := session.recorder()) is None:
        return None
    if recorder.lanes.local.lane.account is not None:
        # It is another loader's dataset, or is wrapped once more: only the outermost is timed.
        return None

    def describe(recorder: Recorder, key: str, location: str | None) -> Feed:
        name = type(wrapper).__name__
        feed = Feed(recorder, key=f"{key}.{name}", name=name, location=location, library=library)
        feed.keeps_batches = keeps_batches
        return feed

    return Epoch(origin_of(wrapper).feed(recorder, describe), next)
