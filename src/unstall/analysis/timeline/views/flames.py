"""The stacks that made a loader's batches, merged into a tree."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.stages import naming
from unstall.analysis.stages.attribution import StackWeights, attribute_time
from unstall.analysis.stages.naming import FunctionKey, function_key
from unstall.analysis.stages.totals import UNSAMPLED
from unstall.analysis.timeline.views.records import Flame

_LEAST_SHARE = 0.0005
_MAX_NAME = 120


@dataclass(eq=False)
class _Branch:
    """Nanoseconds, with those of the branches beneath."""

    name: str
    place: str = ""
    own: bool = False
    total: float = 0
    blocked: float = 0
    beneath: dict[FunctionKey, _Branch] = field(default_factory=dict)


def of_loader(group: LoaderRecording, title: str, limit: int) -> Flame | None:
    """Of its workers, or without any, of its calls in the loop. Only the `limit` widest nodes are kept."""
    root = _grow(group)
    if not root.beneath or root.total <= 0:
        return None
    depths, branches = zip(*_widest(root, limit), strict=True)
    return Flame(
        title=title,
        depths=list(depths),
        names=[branch.name[:_MAX_NAME] for branch in branches],
        places=[branch.place[-_MAX_NAME:] for branch in branches],
        own=[branch.own and not group.source.is_emulated for branch in branches],
        seconds=[round(branch.total / 1e9, 9) for branch in branches],
        blocked=[round(branch.blocked / 1e9, 6) for branch in branches],
    )


def _grow(group: LoaderRecording) -> _Branch:
    evidence = StackWeights()
    for worker in group.workers:
        evidence.add(worker)
    for part in group.consumers if not group.workers and not group.source.num_workers else ():
        evidence.add(part.stream, part.sources)
    times = attribute_time(evidence, awaits_workers=False)
    root = _Branch("all workers" if group.workers else "the loop's calls to the loader")
    for shares in (times.cpu, times.queued, times.blocked):
        for stack, nanoseconds in shares.items():
            for branch in _path(root, stack):
                branch.total += nanoseconds
                branch.blocked += nanoseconds * (shares is times.blocked)
    if root.beneath and (unsampled := times.unsampled_cpu + times.unsampled_blocked):
        root.beneath["", UNSAMPLED] = _Branch(UNSAMPLED, total=unsampled, blocked=times.unsampled_blocked)
        root.total, root.blocked = root.total + unsampled, root.blocked + times.unsampled_blocked
    return root


def _path(branch: _Branch, stack: naming.Stack) -> Iterator[_Branch]:
    yield branch
    last = None
    for frame in stack:
        key = function_key(frame)
        if key == last:  # a comprehension, or a function that calls itself
            continue
        if key not in branch.beneath:
            name, own = key[1].rpartition("<locals>.")[2], frame.origin in ("user", "label")
            branch.beneath[key] = _Branch(name, frame.short_file, own)
        branch, last = branch.beneath[key], key
        yield branch


def _widest(root: _Branch, limit: int) -> Iterator[tuple[int, _Branch]]:
    kept: set[_Branch] = set()
    waiting = [(-root.total, id(root), root)]
    while waiting and len(kept) < limit:
        kept.add(branch := heapq.heappop(waiting)[2])
        for one in branch.beneath.values():
            if one.total >= _LEAST_SHARE * root.total:
                heapq.heappush(waiting, (-one.total, id(one), one))
    pending = [(0, root)]
    while pending:
        depth, branch = pending.pop()
        yield depth, branch
        pending += [(depth + 1, one) for one in sorted(branch.beneath.values(), key=lambda b: b.total) if one in kept]
