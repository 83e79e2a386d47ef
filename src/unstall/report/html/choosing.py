"""Which parts of a report its page shows in full."""

from __future__ import annotations

from collections.abc import Sequence

from unstall.analysis.result import Loader, Report, Stage
from unstall.benchmarking.result import Benchmark, Configuration, Repeat

_MAX_LOADERS, _MAX_CONFIGURATIONS, _MAX_STAGES = 4, 8, 6
_NOTABLE_SHARE = 0.05


def in_full(report: Report) -> Sequence[Loader]:
    """The first loaders, each on the rank where it waits most; or the first configurations that ran."""
    if isinstance(report, Benchmark):
        return [one for one in report.loaders if one.repeats][:_MAX_CONFIGURATIONS]
    chosen: dict[tuple[object, ...], Loader] = {}
    for loader in report.loaders:
        known = chosen.setdefault(key := (loader.name, loader.location, loader.role), loader)
        if (loader.wait_seconds or 0) > (known.wait_seconds or 0):
            chosen[key] = loader
    return list(chosen.values())[:_MAX_LOADERS]


def at_fault(loader: Loader, report: Report) -> list[Stage]:
    """The stages with a line that are large, or that a finding names. An emulation has none of the user's."""
    if report.emulation is not None:
        return []
    named = {finding.location for finding in report.findings if finding.loader == loader.name}
    placed = (stage for stage in loader.stages if stage.file and stage.line)
    return [stage for stage in placed if stage.share >= _NOTABLE_SHARE or stage.location in named][:_MAX_STAGES]


def typical(configuration: Configuration) -> Repeat:
    """The repeat of median speed, which the findings are about too."""
    repeats = sorted(configuration.repeats, key=lambda repeat: repeat.batches_per_second or 0)
    return repeats[len(repeats) // 2]
