"""What the adapters share whose library's pipeline may be a loader itself, or a part of another's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unstall.capture import session
from unstall.capture.graph import describing, nodes
from unstall.capture.inspection.locations import frame_package, receiving_frame
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.recorder.loader import LoaderRecorder, creation_site
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.session import try_inspect


@session.guarded
def new_epoch(pipeline: object, library: str, name: str, settings: Callable[[], Any] = dict) -> Epoch | None:
    """An epoch over it.

    `settings` gives more fields of its source, the feed's `keeps_batches`, and an `outline`: words for its steps and
    for those of their settings that stay the same from epoch to epoch and from rank to rank.
    """
    if (recorder := current_recorder()) is None:
        return None

    def describe(recorder: ProcessRecorder, key: str, location: str | None) -> LoaderRecorder:
        fields = try_inspect(settings) or {}
        keeps_batches = fields.pop("keeps_batches", True)
        site, outline = describing.site(pipeline), describing.fingerprint(fields.pop("outline", ()))
        # A pipeline that is made anew for each epoch is known by the line that makes it, and by that which reads it.
        # The outline tells it from another one that the same lines make, as a loop over settings does.
        key = f"{key}.{site}.{name}.{outline}"
        feed = LoaderRecorder(recorder, key=key, name=name, location=site or location, library=library, **fields)
        feed.keeps_batches = keeps_batches
        feed.state.has_workers = bool(fields.get("num_workers"))
        return feed

    return Epoch(creation_site(pipeline).loader_recorder(recorder, describe), next)


def is_inside() -> bool:
    """Whether this thread is producing for some loader."""
    return nodes.anchor() is not None


def is_called_by(package: str) -> bool:
    """Whether a library reads the pipeline for its own ends."""
    return (frame := receiving_frame()) is not None and frame_package(frame) == package
