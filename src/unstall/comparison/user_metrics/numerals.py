"""Read numbers that are written as text, with a decimal point or a decimal comma.

Most numbers show their own mark. One such as 12.125 or 12,125 does not, and is read by the other cells of its metric.
Cells of other metrics count only where two agree and cannot be labels; one alone at most raises a doubt.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,' ]{0,40}(e[-+]?\d{1,4})? ?%?", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a thousands mark, or three decimals
_WELL_GROUPED = re.compile(r"[-+]?(\d*|\d{1,3}([,' ]\d{3})+)(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_LIKE_A_LABEL = re.compile(r"\d[.,]\d")  # two devices, or a version
_INTEGER_LIST = re.compile(r"\d{1,2}(, ?\d{1,2}){2,64}|\d{1,2}, \d{1,2}")
_SWAP_MARKS = str.maketrans(",.", ".,")


class AmbiguousNumberError(ValueError):
    """A cell can be read as two numbers. The message gives both readings, and why neither is sure."""

    def __init__(self, digits: str, cause: str) -> None:
        super().__init__(f"{digits.replace(',', '.')} or {re.sub('[.,]', '', digits)}, since {cause}")


class MetricCell(NamedTuple):
    """The text of one cell, and the metric that it belongs to."""

    metric: str
    text: str


def is_number(cell: str) -> bool:
    """Return whether the text looks like a finite number, and not like a date or a version."""
    return _NUMBER.fullmatch(_tidy(cell)) is not None and cell.count(".") < 2


def is_not_finite(cell: str) -> bool:
    """Return whether the text spells NaN or infinity."""
    return _NOT_FINITE.fullmatch(_tidy(cell)) is not None


def is_integer_list(cell: str) -> bool:
    """Return whether the text can only be a list of small numbers, such as the devices `0,1,2`."""
    return "," in cell and _INTEGER_LIST.fullmatch(cell.strip()) is not None


def may_be_integer_list(cell: str) -> bool:
    """Return whether the text is as likely a list as a number, like `0,1`."""
    return "," in cell and _LIKE_A_LABEL.fullmatch(cell.strip()) is not None


class NumberReader:
    """Reads the numbers of one table, having first seen all of them to learn which decimal marks they use."""

    def __init__(self, cells: Iterable[MetricCell], delimiter: str) -> None:
        self._delimiter = delimiter
        self._metric_examples: dict[str, dict[str, str]] = defaultdict(dict)
        """For each metric and decimal mark, one number that shows that mark."""
        self._table_examples: dict[str, list[MetricCell]] = defaultdict(list)
        """For each decimal mark, up to two different cells of any metric that show it."""
        self._metrics_with_thousands_points: set[str] = set()
        for metric, text in cells:
            digits = _digits(text)
            if (mark := _visible_decimal_mark(digits)) is None:
                continue
            self._metric_examples[metric].setdefault(mark, digits)
            if mark == "," and "." in digits:
                self._metrics_with_thousands_points.add(metric)
            examples = self._table_examples[mark]
            if len(examples) < 2 and (metric, digits) not in examples and not _LIKE_A_LABEL.fullmatch(digits):
                examples.append(MetricCell(metric, digits))

    def read(self, text: str, metric: str) -> float:
        """Return the number in a cell. Raise AmbiguousNumberError, or ValueError if the text is no number."""
        if is_not_finite(text):
            return float(_tidy(text))
        digits = _digits(text)
        if not _AMBIGUOUS.fullmatch(digits):
            decimal_mark = _visible_decimal_mark(digits) or "."
        elif "." in digits:
            decimal_mark = self._decimal_mark_given_point(digits, metric)
        else:
            decimal_mark = self._decimal_mark_given_comma(digits, metric)
        digits = digits.translate(_SWAP_MARKS) if decimal_mark == "," else digits
        if not _WELL_GROUPED.fullmatch(digits):
            raise ValueError(text)
        return float(re.sub("[,' ]", "", digits)) / (100 if text.rstrip().endswith("%") else 1)

    def _decimal_mark_given_point(self, digits: str, metric: str) -> str:
        """Decide whether a number like 12.125 has a decimal point, or a thousands point and so a decimal comma."""
        examples, commas = self._metric_examples[metric], self._table_examples[","]
        has_only_commas = self._delimiter == ";" and len(commas) > 1 and not self._table_examples["."]
        if (metric in self._metrics_with_thousands_points or has_only_commas) and "." not in examples:
            return ","
        if "," in examples:
            raise AmbiguousNumberError(digits, f"{examples[',']!r} in the same metric has a decimal comma")
        # A spreadsheet that writes decimal commas separates its cells with something else.
        if "." not in examples and self._delimiter != "," and commas:
            raise AmbiguousNumberError(digits, f"{commas[0].text!r} in {commas[0].metric} has a decimal comma")
        return "."

    def _decimal_mark_given_comma(self, digits: str, metric: str) -> str:
        """Decide whether a number like 12,125 has a decimal comma, or a thousands comma and so a decimal point."""
        examples = self._metric_examples[metric]
        marks = set(examples) or {mark for mark, cells in self._table_examples.items() if len(cells) > 1}
        if self._delimiter == ";":
            marks.add(",")
        elif self._delimiter != "," and not examples and "." in marks:
            marks.clear()  # with tabs or bars, the points of other metrics do not tell
        if len(marks) == 1:
            return marks.pop()
        cause = "the file has both decimal marks" if marks else "no other value shows the decimal mark"
        raise AmbiguousNumberError(digits, cause)


def _tidy(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def _digits(cell: str) -> str:
    return _tidy(cell).removesuffix("%").rstrip()


def _visible_decimal_mark(digits: str) -> str | None:
    """Return the decimal mark, if the number itself tells. A mark that comes twice is the one for thousands."""
    last = max(digits.rfind(","), digits.rfind("."))
    if last < 0 or _AMBIGUOUS.fullmatch(digits) or not _NUMBER.fullmatch(digits):
        return None
    return digits[last] if digits.count(digits[last]) == 1 else digits[last].translate(_SWAP_MARKS)
