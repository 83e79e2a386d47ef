"""Take loaders that train one after another as one, so that a run is not compared by a small part of its batches."""

from __future__ import annotations

from dataclasses import replace

from unstall.analysis.batches import roles
from unstall.analysis.batches.grouping import LoaderRecording, group_by_loader
from unstall.analysis.batches.roles import assign_roles, feed_same_steps
from unstall.common import units
from unstall.runfile.events import Role
from unstall.runfile.run import Run

_KEY = "training"
_NOTABLE_SHARE = 0.25


def training_as_one(run: Run) -> tuple[list[LoaderRecording], str | None]:
    """Return the run's groups with each rank's training loaders in one, and a note on what that one covers."""
    found = group_by_loader(run)
    role_of = assign_roles(found)
    on_rank: dict[int, dict[LoaderRecording, Role]] = {}
    for group in found:
        if role_of[group] != "eval" and group.count_batches() and not roles.is_background(group):
            on_rank.setdefault(group.source.rank, {})[group] = role_of[group]
    chosen = {rank: _choose(some) for rank, some in sorted(on_rank.items()) if "train" in some.values()}
    note = next((note for _, note in chosen.values() if note), None)
    if all(len(pool) == 1 for pool, _ in chosen.values()):
        return found, note
    keys = {(rank, key, one.evaluates): _KEY for rank, (pool, _) in chosen.items() for one in pool for key in one.keys}
    found = group_by_loader(run, keys)
    for group in (group for group in found if group.source.key == _KEY):
        group.source = replace(chosen[group.source.rank][0][0].source, key=_KEY, role="train")
    return found, note


def _choose(role_of: dict[LoaderRecording, Role]) -> tuple[list[LoaderRecording], str | None]:
    """Return one rank's loaders to pool, the largest first. Those that feed its steps too are in its pace already."""
    main = max((group for group, role in role_of.items() if role == "train"), key=LoaderRecording.count_batches)
    apart = [main, *(group for group in role_of if group is not main and not feed_same_steps(main, group))]
    pool, total = (
        [group for group in apart if role_of[group] == "train"],
        sum(map(LoaderRecording.count_batches, apart)),
    )
    is_guess = not main.trains and main.source.role is None
    if is_guess and 2 * sum(map(LoaderRecording.count_batches, pool)) < total:
        pool = apart
    counted = sum(map(LoaderRecording.count_batches, pool))
    covered = main.source.name + (f" and {units.count(len(pool) - 1, 'more loader')}" if len(pool) > 1 else "")
    if total - counted >= _NOTABLE_SHARE * total:
        return pool, (
            f"Its figures cover {covered}: {counted:,} of the {total:,} batches that may be for training. If the "
            'others are, wrap their loaders in unstall.watch(loader, role="train").'
        )
    return pool, f"Its figures cover {covered}, taken as one." if len(pool) > 1 else None
