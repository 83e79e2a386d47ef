"""Libraries' wrappers around a DataLoader. They read one batch ahead, so it is the wrapper that is timed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from unstall.capture.adapters import outermost
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_iterator

# By module: each class, and whether it passes the inner loader's batches on one for one.
_WRAPPERS = {
    "accelerate.data_loader": {"DataLoaderShard": True, "DataLoaderDispatcher": False, "SkipDataLoader": True},
    "timm.data.loader": {"PrefetchLoader": True},
    "timm.data.naflex_loader": {"NaFlexPrefetchLoader": True},
}


def adapt(module: ModuleType) -> None:
    """Hook those of the module's wrappers that this version of it has."""
    library = module.__name__.partition(".")[0]
    for name, keeps_batches in _WRAPPERS[module.__name__].items():
        if (wrapper := getattr(module, name, None)) is not None and "__iter__" in vars(wrapper):
            time_iter(wrapper.__iter__, library, keeps_batches=keeps_batches, as_node=True, outline=_inner_loaders)


def _inner_loaders(wrapper: object) -> list[object]:
    """A trainer makes the wrappers for training and for evaluation under one line of the user's code."""
    from unstall.capture.adapters.torch import kind_of

    loader = sys.modules["torch.utils.data.dataloader"].DataLoader
    return [kind_of(value) for value in vars(wrapper).values() if issubclass(type(value), loader)]


def time_iter(
    method: object,
    library: str,
    *,
    keeps_batches: bool,
    as_node: bool,
    outline: Callable[[Any], Iterable[object]] | None = None,
) -> None:
    """Make what a method returns or yields a loader, wherever it is not a part of another one."""

    def settings(loader: object) -> dict[str, object]:
        return {"keeps_batches": keeps_batches, "outline": (outline and try_inspect(outline, loader)) or ()}

    def iterate(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        epoch = None
        if not outermost.is_inside() and not outermost.is_called_by(library):
            epoch = outermost.new_epoch(self, library, type(self).__name__, functools.partial(settings, self))
        if epoch is None:
            return original(self, *args, **kwargs)
        if as_node:
            epoch.as_node()
        return time_iterator(epoch.open(lambda _: original(self, *args, **kwargs), None), epoch)

    hook_function(method, iterate)
