"""Read numbers that are written as text, with a decimal point or a decimal comma.

Most show their own mark. One such as 12.125 or 12,125 does not, and is read by the other cells of its metric. Those
of other metrics count only where two agree and cannot be labels; one alone at most raises a doubt.
docs/compare.md gives the rules in words.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,' ]{0,40}(e[-+]?\d{1,4})? ?%?", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a thousands mark, or three decimals
_GROUPED = re.compile(r"[-+]?(\d*|\d{1,3}([,' ]\d{3})+)(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_LIKE_A_LABEL = re.compile(r"\d[.,]\d")  # two devices, or a version
_LIST = re.compile(r"\d{1,2}(, ?\d{1,2}){2,64}|\d{1,2}, \d{1,2}")
_SWAPPED = str.maketrans(",.", ".,")


class AmbiguousError(ValueError):
    """A cell can be read as two numbers. The message gives both, and the cause."""


def is_number(cell: str) -> bool:
    """Whether the text looks like a finite number, and not like a date or a version."""
    return _NUMBER.fullmatch(_plain(cell)) is not None and cell.count(".") < 2


def is_not_finite(cell: str) -> bool:
    """Whether it spells NaN or infinity."""
    return _NOT_FINITE.fullmatch(_plain(cell)) is not None


def is_list(cell: str) -> bool:
    """Whether it can only be a list of small numbers, such as the devices `0,1,2`."""
    return "," in cell and _LIST.fullmatch(cell.strip()) is not None


def may_be_list(cell: str) -> bool:
    """Whether it is as likely a list as a number, like `0,1`."""
    return "," in cell and _LIKE_A_LABEL.fullmatch(cell.strip()) is not None


class Numerals:
    """Reads the cells of one table. It is given all the cells of its metrics first, each with its metric's name."""

    def __init__(self, cells: Iterable[tuple[str, str]], delimiter: str) -> None:
        self._delimiter = delimiter
        self._own: dict[str, dict[str, str]] = defaultdict(dict)
        """By metric and decimal mark, a cell that shows it."""
        self._grouped: set[str] = set()
        """The metrics with a cell such as 1.234,5, in which a point marks thousands."""
        self._table: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """By decimal mark, up to two different cells of any metric that show it, with their metrics."""
        for metric, cell in cells:
            if (mark := _shown_mark(digits := _digits(cell))) is not None:
                self._own[metric].setdefault(mark, digits)
                if mark == "," and "." in digits:
                    self._grouped.add(metric)
                seen = self._table[mark]
                if len(seen) < 2 and (metric, digits) not in seen and not _LIKE_A_LABEL.fullmatch(digits):
                    seen.append((metric, digits))

    def read(self, cell: str, metric: str) -> float:
        """Raises AmbiguousError, or ValueError if it is no number."""
        if is_not_finite(cell):
            return float(_plain(cell))
        digits = _digits(cell)
        if not _EITHER.fullmatch(digits):
            mark = _shown_mark(digits) or "."
        elif "." in digits:
            mark = self._mark_for_point(digits, metric)
        else:
            mark = self._mark_for_comma(digits, metric)
        digits = digits.translate(_SWAPPED) if mark == "," else digits
        if not _GROUPED.fullmatch(digits):
            raise ValueError(cell)
        return float(re.sub("[,' ]", "", digits)) / (100 if cell.rstrip().endswith("%") else 1)

    def _mark_for_point(self, digits: str, metric: str) -> str:
        own = self._own[metric]
        has_only_commas = self._delimiter == ";" and len(self._table[","]) > 1 and not self._table["."]
        if (metric in self._grouped or has_only_commas) and "." not in own:
            return ","
        if "," in own:
            raise _ambiguous(digits, f"{own[',']!r} in the same metric has a decimal comma")
        # A spreadsheet that writes decimal commas separates its cells with something else.
        if "." not in own and self._delimiter != "," and (commas := self._table[","]):
            raise _ambiguous(digits, f"{commas[0][1]!r} in {commas[0][0]} has a decimal comma")
        return "."

    def _mark_for_comma(self, digits: str, metric: str) -> str:
        own = self._own[metric]
        marks = set(own) or {mark for mark, seen in self._table.items() if len(seen) > 1}
        if self._delimiter == ";":
            marks.add(",")
        elif self._delimiter != "," and not own:
            marks = set() if "." in marks else marks
        if len(marks) == 1:
            return marks.pop()
        raise _ambiguous(
            digits, "the file has both decimal marks" if marks else "no other value shows the decimal mark"
        )


def _plain(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def _digits(cell: str) -> str:
    return _plain(cell).removesuffix("%").rstrip()


def _shown_mark(digits: str) -> str | None:
    """Return the decimal mark, if the number itself tells. A mark that comes twice is the one for thousands."""
    last = max(digits.rfind(","), digits.rfind("."))
    if last < 0 or _EITHER.fullmatch(digits) or not _NUMBER.fullmatch(digits):
        return None
    return digits[last] if digits.count(digits[last]) == 1 else digits[last].translate(_SWAPPED)


def _ambiguous(digits: str, cause: str) -> AmbiguousError:
    return AmbiguousError(f"{digits.replace(',', '.')} or {re.sub('[.,]', '', digits)}, since {cause}")
