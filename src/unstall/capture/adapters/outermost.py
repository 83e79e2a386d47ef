"""What the adapters share whose library's pipeline may be a loader itself, or a part of another's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unstall.capture import session
from unstall.capture.epochs import Epoch
from unstall.capture.feeds import Feed, origin_of
from unstall.capture.graph import describing, nodes
from unstall.capture.inspection.locations import frame_package, receiving_frame
from unstall.capture.recorder import Recorder


@session.guarded
def new_epoch(pipeline: object, library: str, name: str, settings: Callable[[], Any] = dict) -> Epoch | None:
    """An epoch over it.

    `settings` gives more fields of its source, the feed's `keeps_batches`, and an `outline`: words for its steps and
    for those of their settings that stay the same from epoch to epoch and from rank to rank.
    """
    if (recorder := session.recorder()) is None:
        return None

    def describe(recorder: Recorder, key: str, location: str | None) -> Feed:
        fields = session.optional(settings) or {}
        keeps_batches = fields.pop("keeps_batches", True)
        site, outline = describing.site(pipeline), describing.fingerprint(fields.pop("outline", ()))
        # A pipeline that is made anew for each epoch is known by the line that makes it, and by that which reads it.
        # The outline tells it from another one that the same lines make, as a loop over settings does.
        key = f"{key}.{site}.{name}.{outline}"
        feed = Feed(recorder, key=key, name=name, location=site or location, library=library, **fields)
        feed.keeps_batches = keeps_batches
        feed.account.has_workers = bool(fields.get("num_workers"))
        return feed

    return Epoch(origin_of(pipeline).feed(recorder, describe), next)


def is_inside() -> bool:
    """Whether this thread is producing for some loader."""
    return nodes.anchor() is not None


def is_called_by(package: str) -> bool:
    """Whether a library reads the pipeline for its own ends."""
    return (frame := receiving_frame()) is not None and frame_package(frame) == package
