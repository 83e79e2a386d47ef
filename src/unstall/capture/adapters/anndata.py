"""Hook AnnData. Its batches are views that read their data only when the step touches it, which is input time too."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unstall.capture import session
from unstall.capture.adapters import generic
from unstall.capture.graph import descriptions, nodes
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection import versions
from unstall.capture.inspection.locations import user_call_line
from unstall.capture.session import try_inspect


def adapt(module: ModuleType) -> None:
    """Hook `anndata`."""
    collection = getattr(getattr(module, "experimental", None), "AnnCollection", None)
    generic.time_as_loader(getattr(module.AnnData, "chunked_X", None), "anndata")
    generic.time_as_loader(getattr(collection, "iterate_axis", None), "anndata")
    collection_module: Any = sys.modules.get(getattr(collection, "__module__", ""))
    # `X` is public. In a version that is not known, the views' other reads go untimed, and the batches' rows say so.
    for cls in (module.AnnData, getattr(collection_module, "AnnCollectionView", None)):
        hook_function(getattr(getattr(cls, "X", None), "fget", None), _read_matrix)
    if versions.is_known_version("anndata"):
        descriptions.track_creation_lines(collection)
        hook_function(collection_module.MapObsView.__getitem__, _read_field)


def _read_matrix(original: Callable[..., Any], data: Any, /, *args: Any, **kwargs: Any) -> Any:
    read = functools.partial(original, data, *args, **kwargs)
    return _time_as_input(read, "X") if vars(data).get("_is_view", True) else read()


def _read_field(original: Callable[..., Any], view: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _time_as_input(functools.partial(original, view, *args, **kwargs), str(view.attr))


def _time_as_input(read: Callable[[], Any], field: str) -> Any:
    """Call `read()`, and count it as a wait for the loader whose epoch is under way, unless it runs in a loader."""
    recorder = session.current.recorder if session.current is not None else None
    epoch = None if recorder is None or recorder.closed or generic.is_inside_loader() else recorder.latest_open_epoch()
    if epoch is None or (node := try_inspect(_add_read_node, epoch.loader.graph, f"read {field}")) is None:
        return read()
    return epoch.read_lazy_batch(lambda: node.call(read))


def _add_read_node(graph: nodes.Graph, name: str) -> nodes.Node:
    loader = graph.nodes[0] if graph.nodes else graph.root
    return loader.add_input(name, name, "in the step", user_call_line(), follows=True)
