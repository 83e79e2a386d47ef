"""The timeline and the flame graph: their frames and their data. The page's script draws them."""

from __future__ import annotations

from unstall.analysis.timeline.views.records import Flame, View
from unstall.common import units
from unstall.report.html import blocks
from unstall.report.html.markup import Html, data, joined, tag

_MAX_STALLS = 8
_NO_SCRIPT = tag("noscript", blocks.hint("Drawing this needs JavaScript."))
_BUTTONS = {"in": "Zoom in", "out": "Zoom out", "reset": "Reset"}
_LEGEND = {"wait": "waiting for data", "step": "step", "work": "making a batch"}
_TIMELINE_KEYS = (
    "Drag to zoom, or hold Ctrl and scroll. Keys: + and - zoom, left and right pan, up and down choose a row, "
    "N and P go to the next and the previous stall, and 0 resets."
)
_FLAME_KEYS = "Click or press Enter to zoom into a function. Arrow keys move, and Escape resets."


def timeline(view: View) -> Html:
    """Lanes, and beneath them the curves, on one axis. Nothing if there is neither."""
    if not view.tracks and not any(view.hosts.values()):
        return Html()
    buttons = (tag("button", text, data_do=action) for action, text in _BUTTONS.items())
    options = [tag("option", track.loop.title) for track in view.tracks]
    chooser = tag("label", "Workers and curves of ", tag("select", options)) if len(options) > 1 else None
    legend = _legend(_LEGEND), tag("span", "\N{BLACK DOWN-POINTING TRIANGLE} long stall")
    merged = "Where a bar stands for several batches, its height is their busy part. " * bool(view.tracks)
    return tag(
        "div.timeline",
        tag("div.controls", buttons, chooser),
        tag("p.legend", legend) if view.tracks else None,
        tag("canvas", tabindex=0, role="application", aria_label=f"Timeline. {_TIMELINE_KEYS}"),
        tag("p.readout", role="status"),
        tag("div.cursor", hidden=""),
        _stalls(view),
        tag("p.hint.remark"),
        blocks.hint(view.note),
        tag("p.hint.keys", merged, _TIMELINE_KEYS),
        _NO_SCRIPT,
        data({"tracks": view.tracks, "first": view.first, "hosts": view.hosts}),
    )


def flames(view: View, *, titled: bool) -> Html:
    """One for each loader."""
    drawn = joined((tag("h3", flame.title) if titled else None, _flame(flame)) for flame in view.flames)
    legend = _legend({"own": tag("b", "your code"), "step": "libraries", "blocked": "blocked, off the CPU"})
    return joined(tag("p.legend", legend), drawn, tag("p.hint.keys", _FLAME_KEYS)) if drawn else drawn


def _legend(meanings: dict[str, str]) -> Html:
    return joined(tag("span", tag(f"i.{kind}"), text) for kind, text in meanings.items())


def _flame(flame: Flame) -> Html:
    frames = tag("div.frames", role="group", aria_label=f"Flame graph of {flame.title}. {_FLAME_KEYS}")
    return tag("div.flame", frames, tag("p.readout", role="status"), _NO_SCRIPT, data(flame))


def _stalls(view: View) -> Html | None:
    every = [(at, track, stall) for at, track in enumerate(view.tracks) for stall in track.stalls]
    buttons = [
        tag(
            "button",
            tag("b", units.duration(stall.length / 1e6)),
            f" {stall.cause}" + f", {track.loop.title}" * (len(view.tracks) > 1),
            data_track=at,
            data_start=stall.start,
        )
        for at, track, stall in sorted(every, key=lambda one: -one[2].length)[:_MAX_STALLS]
    ]
    return tag("div.stalls", tag("span", "Longest stalls"), buttons) if buttons else None
