"""Each renderer on documents that are built by hand."""

import re

import pytest

from unstall.report.document import (
    BarChart,
    Cell,
    Document,
    Drawing,
    Fix,
    Fixes,
    FlowChart,
    FlowNode,
    Folded,
    Heading,
    Hint,
    KeyFigures,
    LineChart,
    Note,
    PageOnly,
    Point,
    Section,
    SideBySide,
    Table,
    TextOnly,
    Verdict,
)
from unstall.report.renderers import html, markdown, terminal

FIX = Fix(code="slow-stage", place="a.py:3", message="It is slow.", remedy="Cache it.", speedup=2)
SAMPLE = Document(
    [
        Verdict("SLOW", "It waits.", "bad", ["Look here."]),
        KeyFigures({"waiting": "85%"}),
        Section("Loaders", [Heading("Images", "(2 workers)"), "First.", "Second.", Hint("")]),
        Table(("stage", "empty", "share"), [(Cell("read", "plain", " > open"), "", "87%"), ("blur", "", "5%")]),
        Hint("* A caveat."),
        SideBySide([Drawing(["a", "  b"])]),
        Note("Mind this."),
        Fixes([FIX]),
        Folded("More", ["folded away"]),
        PageOnly(["for the page"]),
        TextOnly(["for text"]),
    ]
)


def page_body(*blocks):
    return re.search("<main>(.*)</main>", html.render(Document(blocks)), re.DOTALL)[1]


def point(name, value, low=None, high=None, flag=""):
    return Point(name, value, low, high, "label", flag)


def test_the_terminal_shows_the_text_blocks():
    assert terminal.render(SAMPLE).splitlines() == [
        "SLOW  It waits.",
        "Look here.",
        "",
        "Images (2 workers)",
        "  First.",
        "  Second.",
        "  stage        share",
        "  read > open    87%",
        "  blur            5%",
        "  * A caveat.",
        "  a",
        "    b",
        "",
        "Note: Mind this.",
        "  slow-stage  a.py:3, fixing it gains about 2.0x",
        "    It is slow.",
        "    Fix: Cache it.",
        "  for text",
    ]


def test_markdown_shows_the_text_blocks():
    assert markdown.render(SAMPLE).split("\n\n") == [
        "**SLOW** It waits.",
        "Look here.",
        "**Images** (2 workers)",
        "- First.\n- Second.",
        "| stage | empty | share |\n| :-- | --: | --: |\n| read &gt; open |  | 87% |\n| blur |  | 5% |",
        "- \\* A caveat.",
        "    a\n      b",
        "**Note:** Mind this.",
        "- **slow-stage** (a.py:3) It is slow. Fix: Cache it. That gains about 2.0x.\n- for text",
    ]


def test_the_page_shows_all_but_the_text_only_blocks():
    body = page_body(*SAMPLE.blocks)
    assert [text for text in re.split("<[^>]*>", body) if text.strip()] == [
        *("!", "Slow", "It waits.", "Look here.", "waiting", "85%", "Loaders", "Images ", "(2 workers)", "First."),
        *("Second.", "stage", "share", "read &gt; open", "87%", "blur", "5%", "* A caveat.", "a\n  b\n", "Note:"),
        *(" Mind this.", "gains about ", "2.0x", "slow-stage ", "a.py:3", "It is slow.", "Fix: ", "Cache it.", "More"),
        *("folded away", "for the page"),
    ]
    assert '<header class="verdict bad">' in body and '<td class="words">blur</td><td>5%</td>' in body


@pytest.mark.parametrize(("tone", "code"), [("good", "1;32"), ("bad", "1;31"), ("unsure", "1;33"), ("plain", "1")])
def test_a_tone_has_its_colour_only_if_asked(tone, code):
    document = Document([Verdict("TITLE", tone=tone)])
    assert terminal.render(document, colour=True).startswith(f"\x1b[{code}mTITLE")
    assert terminal.render(document) == "TITLE"


@pytest.mark.parametrize(("width", "kept"), [(36, "abc"), (35, "ab"), (24, "ab"), (23, "a")])
def test_a_narrow_terminal_drops_the_extra_columns_in_their_order(width, kept):
    table = Table(("a", "b", "c"), [["x" * 10] * 3], extra=(2, 1))
    assert terminal.render(Document([table]), width=width).splitlines()[0].split() == list(kept)


def test_a_table_that_folds_keeps_its_columns_and_details_until_the_terminal_is_very_narrow():
    document = Document([Table(("a", "b"), [[Cell("x" * 80, detail=" detail"), "y"]], extra=(1,), folds=True)])
    assert {"b", "detail"} <= set(terminal.render(document, width=72).split())
    assert not {"b", "detail"} & set(terminal.render(document, width=71).split())


def test_a_long_list_of_fixes_is_shortened_on_the_terminal_and_folded_on_the_page():
    fixes = Fixes([Fix(code=f"code-{number}", place="", message="m", remedy="r") for number in range(7)])
    assert terminal.render(Document([fixes])).endswith("Fix: r\n  In --json: code-4, code-5, code-6.")
    shown, _, folded = page_body(fixes).partition("<details>")
    assert (shown.count("<li>"), folded.count("<li>")) == (6, 1)


def test_names_stay_text_in_every_format():
    name = "[/bold] :smile: <i> \x1b[2J"
    table = Table((name,), [[Cell(name, detail=name)]])
    fixes = Fixes([Fix(code=name, place=name, message=name, remedy=name)])
    document = Document([Verdict(name, name, remarks=[name]), Note(name), Hint(name), table, Drawing([name]), fixes])
    assert terminal.render(document).count("[/bold] :smile: <i> ?[2J") == 13
    assert html.render(document).count("[/bold] :smile: &lt;i&gt; ?[2J") == 13
    assert markdown.render(document).count(r"\[/bold\] :smile: &lt;i&gt; ?\[2J") == 12


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a|b*c`d", r"a\|b\*c\`d"),
        ("num_workers __init__", r"num_workers \_\_init\_\_"),
        ("1. www.a https://b", r"1\. www\.a https\://b"),
        ("- a - 1.5", r"\- a - 1.5"),
        ("@a #1 &", "@&#8203;a &#35;&#8203;1 &amp;"),
    ],
)
def test_markdown_escapes_markup_and_nothing_else(text, expected):
    assert markdown.render(Document([text])) == f"- {expected}"


def test_empty_sections_are_left_out_and_three_sections_get_links():
    empty = Section("Empty", [Hint(""), Fixes([]), Folded("f", []), BarChart([point("a", None)]), Table(("a",), [])])
    sections = [Section(title, ["text"]) for title in ("What if", "Source", "Program")]
    assert re.findall('href="#(.*?)"', html.render(Document([empty, *sections]))) == ["what-if", "source", "program"]
    page = html.render(Document([empty, *sections[:2]]))
    assert re.findall("<h2>(.*?)</h2>", page) == ["What if", "Source"] and 'href="#' not in page


def test_bars_start_at_zero_on_an_axis_that_holds_the_intervals_and_the_reference():
    body = page_body(BarChart([point("up", 40, 30, 50), point("down", -20, flag="regressed")], reference=80))
    assert re.findall(r'<i class="(\w+)" style="left:([\d.]+)%;width:([\d.]+)%', body) == [
        *(("bar", "20.00", "40.00"), ("whisker", "50.00", "20.00"), ("rule", "100.00", "0.00")),
        *(("bar", "0.00", "20.00"), ("rule", "100.00", "0.00")),
    ]
    assert body.count('class="flagged"') == 1


def test_a_line_has_round_ticks_and_a_band_and_skips_unknown_values():
    points = [point("1", 10, 5, 20), point("2", None), point("3", float("nan")), point("4", 30, flag="now")]
    body = page_body(LineChart("rate", points, unit="B", reference=35))
    assert re.findall(r'class="tick"[^>]*>(.*?)<', body) == ["0 B", "10 B", "20 B", "30 B", "40 B"]
    assert '<polyline points="25.00,75.0 75.00,25.0">' in body and 'class="rule" x2="100%" y1="12.5%"' in body
    assert '<polygon points="25.00,50.0 75.00,25.0 75.00,25.0 25.00,87.5">' in body and ">now</text>" in body


def test_a_flow_chart_sets_branches_side_by_side_above_their_reader():
    def node(id, inputs, share):
        facts = {"name": f"node{id}", "parameters": "", "facts": "", "output": None}
        return FlowNode(id=id, inputs=inputs, share=share, is_worst=share == 0.75, **facts)

    body = page_body(FlowChart([node(1, [], 0.75), node(2, [], None), node(3, [1, 2], 0.25)]))
    assert re.findall(r'"branch"|node worst|node\d|not timed|>\d+%|the loop', body) == [
        *('"branch"', "node worst", "node1", ">75%", '"branch"', "node2", "not timed", "node3", ">25%", "the loop")
    ]
