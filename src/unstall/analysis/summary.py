"""From a run to its report."""

from __future__ import annotations

from collections import defaultdict

from unstall.analysis import ending, groups, loaders, resources, roles, timeline, verdicts
from unstall.analysis.groups import Group
from unstall.model.codes import Seen
from unstall.model.report import Loader, Report
from unstall.model.run import Run

_ROLE_ORDER = ("train", "eval", "unknown")


def analyse(run: Run) -> Report:
    """The report on a run, finished or not."""
    found = groups.gather(run)
    role_of = roles.assign(found)
    peers: dict[tuple[int, bool], list[Group]] = defaultdict(list)
    for group in found:
        peers[group.source.rank, role_of[group] == "train"].append(group)
    summaries: dict[Group, Loader] = {}
    for group in found:
        training, apart = peers[group.source.rank, True], peers[group.source.rank, False]
        batches = timeline.build(group, training=training, apart=apart, background=roles.is_background(group))
        summaries[group] = loaders.summarise(group, role_of[group], batches)
    found.sort(key=lambda g: (_ROLE_ORDER.index(role_of[g]), g.source.rank, -summaries[g].batches))
    main: dict[int, Group] = {}
    beside = [main.setdefault(g.source.rank, g) is not g and roles.alternates(main[g.source.rank], g) for g in found]
    decision = verdicts.of_run(run, [summaries[group] for group in found], beside)
    cut_off = ending.cut_off(run)
    notes = [f"{cut_off} The figures cover what was recorded."] if cut_off else []
    notes += [note for group in found for note in _notes(group, summaries[group])]
    notes += [note for stream in run.streams for note in stream.notes]
    return Report(
        complete=cut_off is None,
        verdict=decision.verdict,
        reason=decision.reason,
        wait_fraction=decision.wait_fraction,
        max_speedup=verdicts.max_speedup(decision.wait_fraction),
        command=run.manifest.command,
        exit_status=ending.exit_status(run),
        seconds=resources.seconds(run),
        loaders=tuple(summaries[group] for group in found),
        memory=resources.memory(run),
        cpu=resources.cpu(run),
        io=resources.io(run),
        notes=tuple(dict.fromkeys(notes)),
    )


def _notes(group: Group, loader: Loader) -> list[str]:
    notes = []
    advice = "Give unstall.watch(loader, count_fn=...) a function that counts them."
    if loader.samples is None:
        notes.append(f"The samples in the batches of {loader.name} could not be counted. {advice}")
    elif group.count(Seen.GUESSED):
        notes.append(f"The batches of {loader.name} allow more than one count of their samples. {advice}")
    if loader.num_workers and loader.batches and not group.workers:
        notes.append(f"The workers of {loader.name} were not recorded, as when they start before the recording does.")
    if loader.epoch_count > len(loader.epochs):
        notes.append(
            f"Of the {loader.epoch_count:,} epochs of {loader.name}, the first {len(loader.epochs):,} are listed."
        )
    return notes
