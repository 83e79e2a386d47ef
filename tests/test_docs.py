import dataclasses
import re
import shlex
import subprocess
import sys

import click
import pytest
from catalogue import cases_in
from noise import despite_noise
from support import TESTS, UNSTALL, write

from unstall.analysis import result as analysis_result
from unstall.analysis.findings.diagnosis import RULES
from unstall.benchmarking import result
from unstall.cli import _unstall
from unstall.common.errors import UsageError
from unstall.comparison import result as comparison_result
from unstall.emulate.outputs.metrics import Block, CheckpointTransfer, Epoch
from unstall.live.alerts import ALERT_RULES
from unstall.live.metrics import METRIC_DESCRIPTIONS
from unstall.live.status import Alert
from unstall.runfile import emulation
from unstall.runfile.results import MeasuredResult, ProcessFigures, StageCost

DOCS = TESTS.parent / "docs"
README, TUTORIAL = TESTS.parent / "README.md", DOCS / "tutorial.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


EXAMPLES = [one for page in PAGES if page != TUTORIAL for one in blocks(page, "python")]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
@despite_noise
def test_a_python_example_prints_what_it_says(tmp_path, example):
    done = subprocess.run(
        [sys.executable, write(tmp_path / "example.py", example)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == example.rpartition("# ")[2].strip()


def without_figures(text):
    """The words alone: no numbers, units of time, bars or spacing."""
    return " ".join(re.sub(r"[<+-]?\d[\d.,]*(?: ?(?:ms|µs|s)\b|[%x])?|[█|]", "", text).split())


@despite_noise
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    script, printed = tmp_path / "train.py", ""
    for kind, text in BLOCK.findall(TUTORIAL.read_text()):
        if kind == "python":
            write(script, text)
        elif kind == "diff":
            old, new = (re.sub(rf"(?m)^(?:\{other}.*\n|.)", "", text) for other in "+-")
            assert old in script.read_text()
            script.write_text(script.read_text().replace(old, new))
        elif kind == "sh":
            commands = f'exec 2>&1; unstall() {{ {shlex.join(UNSTALL)} "$@"; }}\n{text}'
            done = subprocess.run(["sh", "-ec", commands], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout
            printed = without_figures(done.stdout)
        else:
            for line in text.splitlines():
                assert without_figures(line.removesuffix("...")) in printed
    assert "smooth" in (tmp_path / "before.html").read_text()


def commands_in(page):
    """The arguments of each `unstall` in the page's shell blocks."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for command in re.findall(r"(?:^|&& |then: |srun |mpirun -np \d+ )unstall ([^&]+?)(?= +#| &&|$)", line):
            yield shlex.split(command)


def parse(command, words):
    command.make_context("unstall", list(words))
    if isinstance(command, click.Group):
        parse(command.commands[words[0]], words[1:])


@pytest.mark.parametrize("page", [page for page in PAGES if list(commands_in(page))], ids=lambda page: page.stem)
def test_the_commands_of_a_page_parse(page):
    commands = list(commands_in(page))
    assert len(commands) == len(re.findall(r"(?<![`\w])unstall [a-z]", "".join(blocks(page, "sh"))))
    for words in commands:
        parse(_unstall, words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("emulate --list --json", "--list has no JSON form"),
        ("emulate --find-max --io", "--find-max leaves no run"),
        ("check run --against other --threshold 10", "--threshold: 10 would be 1000%"),
    ],
)
def test_an_option_that_cannot_be_used_is_named(words, message):
    with pytest.raises(UsageError, match=message):
        _unstall(words.split())


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.+)$", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    table = README.read_text().partition("## Documentation")[2]
    assert set(re.findall(r"\(docs/(.+?)\)", table)) == {page.name for page in DOCS.glob("*.md")}


@pytest.mark.parametrize(
    ("module", "pages"),
    [
        (analysis_result, ["usage", "graph", "gpu", "io"]),
        (emulation, ["emulate"]),
        (result, ["usage", "bench", "tune"]),
        (comparison_result, ["compare"]),
    ],
)
def test_every_json_key_is_documented(module, pages):
    stored = (
        StageCost,
        ProcessFigures,
        MeasuredResult,
        Block,
        CheckpointTransfer,
        Epoch,
    )
    records = [
        one for one in vars(module).values() if dataclasses.is_dataclass(one) and one.__module__ == module.__name__
    ]
    keys = {field.name for record in records if record not in stored for field in dataclasses.fields(record)}
    text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
    assert keys - set(re.findall(r"`(\w+)`", text)) == set()


def test_every_finding_is_documented_and_has_a_case():
    assert set(re.findall(r"^### `(.+)`$", (DOCS / "findings.md").read_text(), re.MULTILINE)) == RULES.keys()
    assert {case["finding"] for case in cases_in("workers", "data", "more")} - {None} == RULES.keys()


def test_every_metric_and_alert_is_documented():
    names = {*METRIC_DESCRIPTIONS, *ALERT_RULES, *(field.name for field in dataclasses.fields(Alert))}
    assert names - set(re.findall(r"`([\w-]+)`", (DOCS / "live.md").read_text())) == set()
