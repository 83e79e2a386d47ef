"""Tell training loaders from evaluation loaders, and a trainer's thread from a prefetching one."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from unstall.analysis.batches.grouping import LoaderRecording
from unstall.runfile.codes import CallFlag, CallKind
from unstall.runfile.events import Role

_SHUFFLE_ORDER = {True: 2, None: 1, False: 0}


def is_background(group: LoaderRecording) -> bool:
    """Whether a thread other than the trainer's read it: one that builds no graph, while the main thread works."""
    if group.trains or 2 * group.count_batches(CallFlag.OFF_MAIN) <= group.count_batches():
        return False
    return 4 * group.count_batches(CallFlag.MAIN_RAN) > group.count_batches(CallFlag.PROBED)


def assign_roles(groups: list[LoaderRecording]) -> dict[LoaderRecording, Role]:
    """The role of each group. docs/method.md gives the rules in words."""
    by_rank = defaultdict(list)
    for group in groups:
        by_rank[group.source.rank].append(group)
    return {group: role for peers in by_rank.values() for group, role in _assign_rank(peers).items()}


def _assign_rank(groups: list[LoaderRecording]) -> dict[LoaderRecording, Role]:
    roles: dict[LoaderRecording, Role] = {}
    for group in groups:
        if group.source.role is not None or group.evaluates:
            roles[group] = group.source.role or "eval"
    undecided = [group for group in groups if group not in roles and group.count_batches()]
    declared = [group for group, role in roles.items() if role == "train"]
    main = max(declared or undecided, key=_likelihood, default=None)
    for group in undecided if main is not None else ():
        assert main is not None
        less_shuffled = _SHUFFLE_ORDER[group.source.shuffled] < _SHUFFLE_ORDER[main.source.shuffled]
        if is_background(group) and group is not main:
            roles[group] = "unknown"
        elif group is main or feed_same_steps(main, group) or (group.trains and not less_shuffled):
            roles[group] = "train"
        else:
            roles[group] = "eval" if less_shuffled and group.source.shuffled is False else "unknown"
    return {group: roles.get(group, "unknown") for group in groups}


def _likelihood(group: LoaderRecording) -> tuple[bool, bool, bool, int, int]:
    # One look at a batch before training, as in `next(iter(loader))`, is no training loop.
    batches = group.count_batches()
    return not is_background(group), group.trains, batches > 2, _SHUFFLE_ORDER[group.source.shuffled], batches


def feed_same_steps(first: LoaderRecording, second: LoaderRecording) -> bool:
    """Whether the two feed the same steps, as in `zip(labelled, unlabelled)`."""
    between = 0
    for part in second.consumers:
        for other in first.consumers:
            if other.stream is part.stream:
                theirs = np.sort(other.calls["start"][other.calls["kind"] == CallKind.BATCH])
                ours = np.sort(part.calls["start"][part.calls["kind"] == CallKind.BATCH])
                between += int(np.count_nonzero(np.diff(np.searchsorted(theirs, ours))))
    return 2 * between >= max(second.count_batches(), 1) and 10 * between >= first.count_batches()
