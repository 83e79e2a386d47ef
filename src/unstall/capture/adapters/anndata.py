"""AnnData's batches are views that read their data only when the step touches it. That is input time too."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unstall.capture import session, versions
from unstall.capture.adapters import wrappers
from unstall.capture.graph import describing, nodes
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection.locations import user_call_line
from unstall.capture.session import try_inspect


def adapt(module: ModuleType) -> None:
    """Hook `anndata`."""
    collection = getattr(getattr(module, "experimental", None), "AnnCollection", None)
    wrappers.time_iter(getattr(module.AnnData, "chunked_X", None), "anndata", keeps_batches=True, as_node=True)
    batching = getattr(collection, "iterate_axis", None)
    wrappers.time_iter(batching, "anndata", keeps_batches=True, as_node=True)
    collections: Any = sys.modules.get(getattr(collection, "__module__", ""))
    # `X` is public. In a version that is not known, the views' other reads go untimed, and the batches' rows say so.
    for owner in (module.AnnData, getattr(collections, "AnnCollectionView", None)):
        hook_function(getattr(getattr(owner, "X", None), "fget", None), _read_matrix)
    if versions.is_known("anndata"):
        describing.note_sites(collection)
        hook_function(collections.MapObsView.__getitem__, _read_field)


def _read_matrix(read: Callable[..., Any], view: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(read, view, *args, **kwargs)
    return _as_input(call, "X") if vars(view).get("_is_view", True) else call()


def _read_field(read: Callable[..., Any], view: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _as_input(functools.partial(read, view, *args, **kwargs), str(view.attr))


def _as_input(read: Callable[[], Any], part: str) -> Any:
    recorder = session.current.recorder if session.current is not None else None
    epoch = None if recorder is None or recorder.closed or nodes.anchor() is not None else recorder.latest_open_epoch()
    if epoch is None or (node := try_inspect(_node, epoch.loader.tree, f"read {part}")) is None:
        return read()
    return epoch.read_lazy_batch(lambda: node.call(read))


def _node(tree: nodes.Tree, name: str) -> nodes.Node:
    loader = tree.nodes[0] if tree.nodes else tree.root
    return loader.input(name, name, "in the step", user_call_line(), follows=True)
