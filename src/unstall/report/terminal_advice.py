"""The end of the screen: what is wrong, and which changes would gain most."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from unstall.analysis.result import NEARLY_BEST, Loader, Prediction, Report
from unstall.common import units
from unstall.report.terminal_parts import indented, new_table, text

_MAX_FINDINGS = 4
_MAX_CHANGES = 4
_WORTH_SHOWING = 1.05


def findings(report: Report) -> Iterator[RenderableType]:
    """The first few, each with its remedy."""
    if not report.findings:
        return
    yield Text()
    yield text("Findings", "bold")
    several = len({(loader.name, loader.role) for loader in report.loaders}) > 1
    for finding in report.findings[:_MAX_FINDINGS]:
        facts = [finding.location, finding.loader if several else None]
        if finding.speedup:
            facts.append(f"fixing it gains about {units.ratio(finding.speedup)}" + " in its loop" * several)
        yield indented(
            text(finding.code, "bold yellow") + text("  " + ", ".join(filter(None, facts)), "not bold default")
        )
        yield indented(text(finding.message), 4)
        yield indented(text(f"Fix: {finding.remedy}"), 4)
    if rest := report.findings[_MAX_FINDINGS:]:
        yield indented(text(f"In --json: {', '.join(finding.code for finding in rest)}.", "dim"))


def best_changes(loader: Loader, *, wide: bool) -> Iterator[RenderableType]:
    """The best setting of each kind, in order of gain."""
    if not loader.what_if:
        return
    yield Text()
    kinds: dict[tuple[str, ...], list[Prediction]] = {}
    for prediction in loader.what_if:
        kinds.setdefault(tuple(prediction.change), []).append(prediction)
    # Settings are listed from the smallest.
    best = [next(p for p in kind if p.speedup >= NEARLY_BEST * max(q.speedup for q in kind)) for kind in kinds.values()]
    best = sorted((p for p in best if p.speedup >= _WORTH_SHOWING), key=lambda p: -p.speedup)[:_MAX_CHANGES]
    if not best:
        yield text("What if: ", "bold") + text(f"no change is predicted to gain {_WORTH_SHOWING - 1:.0%}.", "not bold")
        return
    yield text("What if", "bold")
    table = new_table("gain", "change", "samples/s", *(["interval"] if wide else []), left=(1,))
    for prediction in best:
        interval = f"{units.number(prediction.low)} to {units.number(prediction.high)}" if prediction.low else ""
        cells = (units.ratio(prediction.speedup), text(describe(prediction) + " *" * bool(prediction.caveat)))
        table.add_row(*cells, units.number(prediction.samples_per_second), *([interval] if wide else []))
    yield indented(table)
    for caveat in dict.fromkeys(prediction.caveat for prediction in best if prediction.caveat):
        yield indented(text(f"* {caveat}", "dim"))


def describe(prediction: Prediction) -> str:
    """The change in words, or as the argument to paste."""
    change = prediction.change
    if "stage" in change:
        return f"{change['stage']} {'removed' if 'removed' in change else 'twice as fast'}"
    if "cores" in change:
        return f"{change['cores']} cores"
    if "accelerator_speedup" in change:
        return "an accelerator twice as fast"
    return ", ".join(f"{name}={value}" for name, value in change.items())
