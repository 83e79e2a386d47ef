"""Figures as people read them, above all where rounding meets the next unit."""

import pytest

from unstall.common import units


@pytest.mark.parametrize(
    ("format_figure", "texts"),
    [
        (units.duration, {0.00084: "840 µs", 0.0009996: "1 ms", 0.012: "12 ms", 0.9996: "1.0 s", 6.14: "6.1 s"}),
        (units.duration, {99.96: "1 min 40 s", 3599.6: "1 h 0 min", 7500: "2 h 5 min", None: "not measured"}),
        (units.number, {0.123: "0.12", 9.96: "10", 7: "7", 1234.5: "1,234", None: "not measured"}),
        (units.percent, {0: "0%", 0.004: "<1%", 0.72: "72%", None: "not measured"}),
        (units.size, {999: "999 B", 1500: "1.5 kB", 999_600: "1 MB", 412e6: "412 MB", None: "not measured"}),
        (units.ratio, {1.034: "1.03x", 3.64: "3.6x", 1234: "1,234x"}),
        (units.change, {-0.091: "-9.1%", 0.4: "+40%", 1e9: "+inf", None: "not measured"}),
        (lambda value: units.count(value, "batch", "batches"), {1: "1 batch", 2000: "2,000 batches"}),
        (lambda value: units.quantity(value, ""), {0.93456: "0.9346", 12345.6: "12,346", None: "not measured"}),
        (lambda value: units.quantity(value, "samples/s"), {51.84: "51.8 samples/s"}),
        (lambda value: units.quantity(value, "B/s"), {2e6: "2 MB/s"}),
    ],
)
def test_a_figure_is_written_in_its_unit(format_figure, texts):
    assert {value: format_figure(value) for value in texts} == texts
