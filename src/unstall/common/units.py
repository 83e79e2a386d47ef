"""Format figures for people to read. A figure that is None becomes "not measured"."""

from __future__ import annotations

NOT_MEASURED = "not measured"
# The odd limits below, such as 0.9995, are where rounding would carry a value over into the next unit.


def duration(seconds: float | None) -> str:
    """Format seconds in a fitting unit: `840 µs`, `12 ms`, `6.1 s`, `3 min 20 s` or `2 h 5 min`."""
    if seconds is None:
        return NOT_MEASURED
    if seconds < 0.000_999_5:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 0.999_5:
        return f"{number(seconds * 1e3)} ms"
    if seconds < 99.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def number(value: float | None) -> str:
    """Format a number as a whole number from 10 up, and with two significant digits below that."""
    if value is None:
        return NOT_MEASURED
    return f"{value:,.0f}" if value >= 9.95 or isinstance(value, int) else f"{value:.2g}"


def percent(fraction: float | None) -> str:
    """Format a fraction as `72%`. A small share becomes `<1%`, and not `0%`."""
    if fraction is None:
        return NOT_MEASURED
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def size(count: int | None) -> str:
    """Format a number of bytes in decimal units, as in `412 MB`."""
    if count is None:
        return NOT_MEASURED
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale * 0.9995:
            return f"{number(count / scale)} {unit}"
    return f"{count} B"


def ratio(value: float) -> str:
    """Format a ratio as `3.6x`. Close to 1, a second decimal tells a small gain from none."""
    return f"{value:.2f}x" if value < 1.5 else f"{value:.1f}x" if value < 99.95 else f"{value:,.0f}x"


def count(value: int, noun: str, plural: str | None = None) -> str:
    """Format a count with its noun, as in `1 epoch` or `2 epochs`."""
    return f"{value:,} {noun if value == 1 else plural or noun + 's'}"


def change(fraction: float | None) -> str:
    """Format a relative change with its sign, as in `-9.1%` or `+40%`."""
    if fraction is None:
        return NOT_MEASURED
    return f"{fraction:+.1%}" if abs(fraction) < 0.0995 else f"{fraction:+,.0%}" if fraction < 1000 else "+inf"


def quantity(value: float | None, unit: str) -> str:
    """Format a metric's value with its unit. The user's own metrics keep four digits, as an accuracy needs."""
    if value is None:
        return NOT_MEASURED
    if unit in ("s", "B") and value >= 0:
        return duration(value) if unit == "s" else size(round(value))
    if unit == "B/s" and value >= 0:
        return f"{size(round(value))}/s"
    digits = f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.{3 if unit.endswith('/s') else 4}g}"
    return f"{digits} {unit}".rstrip()
