"""The report as JSON."""

from __future__ import annotations

import msgspec

from unstall.model.report import Report


def render(report: Report) -> str:
    """The keys are the fields of `Report`."""
    return msgspec.json.format(msgspec.json.encode(report), indent=2).decode()
