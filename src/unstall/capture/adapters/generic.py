"""Time any library's pipeline as a loader, unless it is a part of another loader. The other adapters build on this."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from unstall.capture import session
from unstall.capture.graph import descriptions, nodes
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection.locations import frame_package, receiving_frame
from unstall.capture.inspection.objects import members
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.recorder.loader import LoaderRecorder, creation_site
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_iterator
from unstall.libraries import Library


class PipelineSummary(NamedTuple):
    """What an adapter can tell about a pipeline before it runs."""

    outline: Iterable[object] = ()
    """Texts and numbers for its steps, and for those settings that are the same in every epoch and on every rank."""
    num_workers: int | None = None
    batch_size: int | None = None
    shuffled: bool | None = None


Summarise = Callable[[Any], PipelineSummary]


def time_loader_classes(module: ModuleType, library: Library) -> None:
    """Time the classes that a library's record lists for this module, as far as this version has them."""
    for loader in library.loaders:
        if loader.module == module.__name__ and (cls := getattr(module, loader.name, None)) is not None:
            method = vars(cls).get(loader.method)
            time_as_loader(method, library.name, _summarise_wrapper, keeps_batches=loader.keeps_batches)


def time_as_loader(
    method: object,
    library: str,
    summarise: Summarise | None = None,
    *,
    keeps_batches: bool = True,
    as_node: bool = True,
) -> None:
    """Hook a method so that what it returns or yields is timed as the batches of a loader.

    Pass `as_node=False` if the adapter adds the pipeline's nodes itself.
    """

    def iterate(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        epoch = None
        if not is_inside_loader() and not is_called_by(library):
            epoch = start_epoch(self, library, type(self).__name__, summarise, keeps_batches=keeps_batches)
        if epoch is None:
            return original(self, *args, **kwargs)
        if as_node:
            epoch.as_node()
        return time_iterator(epoch.open(lambda _: original(self, *args, **kwargs), None), epoch)

    hook_function(method, iterate)


@session.guarded
def start_epoch(
    pipeline: object, library: str, name: str, summarise: Summarise | None = None, *, keeps_batches: bool = True
) -> Epoch | None:
    """Start an epoch over a library's pipeline, or return None if this process records no loaders."""
    if (recorder := current_recorder()) is None:
        return None
    register = functools.partial(_register_pipeline, pipeline, library, name, summarise, keeps_batches)
    return Epoch(creation_site(pipeline).loader_recorder(recorder, register), next)


def is_inside_loader() -> bool:
    """Return whether this thread is producing a batch for some loader."""
    return nodes.current_consumer() is not None


def is_called_by(package: str) -> bool:
    """Return whether the pipeline is being read by this package's own code, and not by the program."""
    return (frame := receiving_frame()) is not None and frame_package(frame) == package


def list_class_tree(cls: Any) -> Iterator[Any]:
    """Yield a class and all its subclasses."""
    yield cls
    for subclass in cls.__subclasses__():
        yield from list_class_tree(subclass)


def is_torch_loader(value: object) -> bool:
    """Return whether the value is a DataLoader of torch, without importing torch."""
    return issubclass(type(value), getattr(sys.modules.get("torch.utils.data.dataloader"), "DataLoader", ()))


def _register_pipeline(
    pipeline: object,
    library: str,
    name: str,
    summarise: Summarise | None,
    keeps_batches: bool,
    recorder: ProcessRecorder,
    key: str,
    location: str | None,
) -> LoaderRecorder:
    """Add a pipeline to the recording as a source of batches."""
    summary = (try_inspect(summarise, pipeline) if summarise else None) or PipelineSummary()
    line = descriptions.creation_line(pipeline)
    # A pipeline that is made anew for each epoch is known by the line that makes it, and by that which reads it.
    # The outline tells it from another one that the same lines make, as a loop over settings does.
    source = LoaderRecorder(
        recorder,
        key=f"{key}.{line}.{name}.{descriptions.short_hash(summary.outline)}",
        name=name,
        location=line or location,
        library=library,
        num_workers=summary.num_workers,
        batch_size=summary.batch_size,
        shuffled=summary.shuffled,
    )
    source.keeps_batches = keeps_batches
    source.state.has_workers = bool(summary.num_workers)
    return source


def _summarise_wrapper(wrapper: object) -> PipelineSummary:
    """Outline a wrapper by the DataLoaders in it, since a trainer makes all its wrappers under one line of the user."""
    loaders = [value for value in members(wrapper).values() if is_torch_loader(value)]
    if not loaders:
        return PipelineSummary()
    from unstall.capture.adapters import torch_graph

    return PipelineSummary([(torch_graph.dataset_name(loader), torch_graph.is_shuffled(loader)) for loader in loaders])
