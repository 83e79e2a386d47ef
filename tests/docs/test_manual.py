"""What the manual shows exists and works, and what exists is in the manual."""

import dataclasses
import inspect
import re
import shlex
import subprocess
import sys
import typing

import click
import pytest
from support import TESTS, UNSTALL, write

import unstall
from unstall.cli import _unstall
from unstall.cli.emulate import postprocess
from unstall.common.errors import UsageError

DOCS = TESTS.parent / "docs"
README, TUTORIAL = TESTS.parent / "README.md", DOCS / "tutorial.md"
PAGES = [README, *sorted(DOCS.glob("*.md")), TESTS.parent / "CHANGELOG.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


USER_PAGES = [page for page in PAGES if page.name != "development.md"]
EXAMPLES = [
    pytest.param(example, id=f"{page.stem}-{number}", marks=[pytest.mark.slow] if "unstall.bench(" in example else [])
    for page in USER_PAGES
    if page != TUTORIAL
    for number, example in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_python_example_prints_what_it_says(tmp_path, example):
    done = subprocess.run(
        [sys.executable, write(tmp_path / "example.py", example)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == example.rpartition("# ")[2].strip()


def without_figures(text):
    """Keep the words, and drop what differs between runs: numbers, units of time, bars and spacing."""
    return " ".join(re.sub(r"[<+-]?\d[\d.,]*(?: ?(?:ms|µs|s)\b|[%x])?|[█|]", "", text).split())


@pytest.mark.slow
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
    """Yield the arguments of each `unstall` in the page's shell blocks."""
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


def test_the_readme_shows_a_report():
    assert blocks(README, "text")[0].startswith("INPUT-BOUND")


def test_the_readme_lists_every_page():
    table = README.read_text().partition("## Documentation")[2]
    assert set(re.findall(r"\(docs/(.+?)\)", table)) == {page.name for page in DOCS.glob("*.md")}


def options_of(command):
    own = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    return own.union(*map(options_of, getattr(command, "commands", {}).values()))


def test_the_options_that_the_manual_names_exist():
    # The reference and the list of findings quote other programs' options, and MLPerf has --dlio-bin-path.
    pages = [page for page in USER_PAGES if page.stem not in ("reference", "findings", "performance")]
    named = {flag for page in pages for flag in re.findall(r"`(--[a-z][\w-]*)", prose(page))}
    assert named - options_of(_unstall) - options_of(postprocess) == {"--dlio-bin-path", "--resume"}


def test_the_python_names_that_the_manual_shows_are_the_public_ones():
    text = "".join(page.read_text() for page in USER_PAGES)
    table = (DOCS / "reference.md").read_text().partition("## Python")[2].partition("###")[0]
    in_table = re.findall(r"`(\w+)", " ".join(re.findall(r"^\| (`.+?) \|", table, re.M)))
    assert {*re.findall(r"\bunstall\.(\w+)", text), *in_table} - {"integrations"} == set(unstall.__all__)


def test_the_parameters_that_the_manual_shows_exist():
    text = "".join(map(prose, USER_PAGES))
    calls = [call for call in re.findall(r"`(?:unstall\.)?(\w+)\(([^`]*)\)`", text) if call[0] in unstall.__all__]
    keywords = {(name, keyword) for name, arguments in calls for keyword in re.findall(r"(\w+)=", arguments)}
    assert ("watch", "count_fn") in keywords
    for name, keyword in keywords:
        assert keyword in inspect.signature(getattr(unstall, name)).parameters, name


def json_keys():
    """Return the fields of every record that `--json` can print."""
    from unstall.api.rendering import Result

    records, seen = [Result], set()
    while records:
        record = records.pop()
        if not dataclasses.is_dataclass(record):
            records += typing.get_args(record)
        elif record not in seen:
            seen.add(record)
            records += [*typing.get_type_hints(record).values(), *record.__subclasses__()]
    return {field.name for record in seen for field in dataclasses.fields(record)}


def test_the_json_keys_are_those_of_the_reference():
    section = (DOCS / "reference.md").read_text().partition("\n## JSON")[2].partition("\n## ")[0]
    key_tables = "".join(re.findall(r"^\| key.*\n(?:\|.*\n)+", section, re.M))
    first_columns = "".join(re.findall(r"^\| (.+?) \|", key_tables, re.M))
    assert set(re.findall(r"`(\w+)`", first_columns)) - json_keys() == set()
    assert json_keys() - set(re.findall(r"`(\w+)`", section)) == set()
