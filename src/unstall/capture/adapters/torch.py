"""torch's DataLoader and its subclasses, in the process that consumes the batches.

The iterators stay torch's own, since frameworks test their type and call their private methods.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from unstall.capture import session, versions
from unstall.capture.adapters import torch_graph, torch_hand_off, torch_workers
from unstall.capture.graph import nodes
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks.in_place import bind_arguments, hook_function
from unstall.capture.inspection.locations import file_origin
from unstall.capture.inspection.objects import class_package, members
from unstall.capture.recorder import workers
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.recorder.loader import LoaderRecorder, creation_site
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.recorder.workers import expect_workers
from unstall.capture.sampler.loader_state import LoaderState
from unstall.capture.sampler.stacks import calls_collate
from unstall.capture.session import try_inspect
from unstall.capture.sources import iterators
from unstall.capture.sources.iterators import route_next, time_iterator
from unstall.runfile.codes import UNKNOWN

_RANDOM_SAMPLERS = frozenset({"RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"})
_SAMPLER_DEPTH = 4


def adapt(module: ModuleType) -> None:
    """Hook `torch.utils.data.dataloader`."""
    loader_class = module.DataLoader

    def __init_subclass__(cls: type, /, **kwargs: Any) -> None:
        super(loader_class, cls).__init_subclass__(**kwargs)
        _hook_loaders(cls)

    workers.hook_processes()
    torch_graph.adapt()
    loader_class.__init_subclass__ = classmethod(__init_subclass__)
    _hook_loaders(loader_class)


@session.guarded
def _hook_loaders(kind: Any) -> None:
    if "__iter__" in vars(kind):
        hook_function(vars(kind)["__iter__"], _iterate)
        # A library's loader with iterators of its own may never call its base's `__init__`.
        code = getattr(vars(kind).get("__init__"), "__code__", None)
        if code and (kind.__module__.startswith("torch.") or file_origin(code.co_filename) == "library"):
            hook_function(vars(kind)["__init__"], _noting_origin)
    for subclass in kind.__subclasses__():
        _hook_loaders(subclass)


def _noting_origin(original: Callable[..., None], loader: object, /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    _note_origin(loader)


def _iterate(method: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
    original, epoch = bind_arguments(method, args, kwargs), _new_epoch(loader)
    if epoch is None:
        return original(loader)
    if not versions.is_known("torch"):
        return time_iterator(epoch.open(original, loader), epoch)
    node, tap = _nodes(loader, epoch.loader) or (None, None)
    with expect_workers(functools.partial(torch_workers.plan, loader, node)):
        iterator = epoch.open(functools.partial(tap.open, original) if tap else original, loader)
    base = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    if not issubclass(type(iterator), base):
        epoch.advance_by(next, node)
        return time_iterator(iterator, epoch)
    plain = iterators.hook_next(type(iterator))
    advance = torch_hand_off.receiving(plain, iterator, epoch.loader.state) or plain
    epoch.advance = tap.in_trainer(advance) if tap else advance
    if tap is not None:
        epoch.untimed = tap.untimed(advance)
        tap.attach(getattr(iterator, "_dataset_fetcher", None))
    _count_items(iterator, epoch.loader.state)
    route_next(iterator, epoch)
    return iterator


@session.guarded
def _nodes(loader: Any, feed: LoaderRecorder) -> tuple[Node, torch_graph.Tap | None] | None:
    consumer = nodes.anchor() or feed.tree.root
    node = try_inspect(torch_graph.loader_node, loader, consumer, str(feed.key), feed.location)
    if node is None or "dataset" not in (fields := members(loader)):
        return None if node is None else (node, None)
    return node, try_inspect(torch_graph.Tap, node, fields["dataset"], {})


@session.guarded
def _count_items(iterator: Any, account: LoaderState) -> None:
    """Without workers, the number of items in a batch is seen where they are collated."""
    fetcher = getattr(iterator, "_dataset_fetcher", None)
    if fetcher is not None and fetcher.auto_collation:
        collate = fetcher.collate_fn

        @calls_collate
        def counting_collate(items: Any) -> Any:
            account.items = len(items) if type(items) is list else UNKNOWN
            return collate(items)

        fetcher.collate_fn = counting_collate


@session.guarded
def _note_origin(loader: object) -> None:
    creation_site(loader)


@session.guarded
def _new_epoch(loader: Any) -> Epoch | None:
    if (recorder := current_recorder()) is None:
        return None
    return Epoch(creation_site(loader).loader_recorder(recorder, functools.partial(_describe, loader)), next)


def kind_of(loader: Any) -> tuple[str, bool | None]:
    """Its dataset's name, and whether it shuffles. They tell apart the loaders that one line makes."""
    settings = members(loader)
    sampler = settings.get("batch_sampler") if settings.get("batch_sampler") is not None else loader
    return _dataset_name(settings.get("dataset", loader)), _is_shuffled(sampler)


def _describe(loader: Any, recorder: ProcessRecorder, key: str, location: str | None) -> LoaderRecorder:
    # Subclasses that skip DataLoader.__init__ lack some or all of these.
    settings = members(loader)
    name, shuffled = kind_of(loader)
    sizes = {field: settings.get(field) for field in ("batch_size", "num_workers", "prefetch_factor")}
    switches = {field: settings.get(field) for field in ("persistent_workers", "pin_memory", "in_order")}
    feed = LoaderRecorder(
        recorder,
        key=f"{key}.{name}.{shuffled}",
        name=name,
        location=location,
        library="torch",
        shuffled=shuffled,
        iterable=bool(settings["_dataset_kind"]) if "_dataset_kind" in settings else None,
        collates=settings["batch_sampler"] is not None if "batch_sampler" in settings else None,
        **{field: value for field, value in sizes.items() if hasattr(value, "__index__")},
        **{field: bool(value) for field, value in switches.items() if value is not None},
    )
    if note := versions.note_if_unknown(class_package(type(loader))):  # a subclass may be another library's
        recorder.note(note)
    collate = settings.get("collate_fn")
    feed.trusts_items = type(collate) is FunctionType and collate.__module__ == "torch.utils.data._utils.collate"
    # A sampler of batches may be given as either of the two, and then has the size.
    holders = (settings, members(settings.get("batch_sampler")), members(settings.get("sampler")))
    feed.usual_samples = next((size for one in holders if type(size := one.get("batch_size")) is int), UNKNOWN)
    if not versions.is_known("torch"):  # its workers go unseen, and waiting for them is no stage
        feed.state.has_workers = bool(sizes["num_workers"])
    return feed


def _dataset_name(dataset: object) -> str:
    """The name of the dataset's class, or of the one that it is a subset of."""
    if type(dataset).__name__ == "Subset":
        dataset = members(dataset).get("dataset", dataset)
    return type(dataset).__name__


def _is_shuffled(sampler: object) -> bool | None:
    """Look through the layers of samplers; None if they are of no known kind."""
    for _ in range(_SAMPLER_DEPTH):
        classes = {cls.__name__ for cls in type(sampler).__mro__}
        fields = members(sampler)
        if classes & _RANDOM_SAMPLERS or "SequentialSampler" in classes:
            return "SequentialSampler" not in classes
        if isinstance(fields.get("shuffle"), bool):
            return bool(fields["shuffle"])
        sampler = fields["batch_sampler"] if fields.get("batch_sampler") is not None else fields.get("sampler")
    return None
