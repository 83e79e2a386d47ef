"""The HTML report as a file and as data. test_html_browser.py opens it."""

import json
import os
import pickle
import re
import shutil
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from html_runs import plant
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, write
from synthetic import MS, Synthetic
from unstall.analysis.timeline.views import thinning

import unstall
from unstall import cli
from unstall.analysis.timeline.thinning import keep_extremes
from unstall.common.errors import RunFileError
from unstall.report.source_lines import read_excerpt
from unstall.runfile import layout
from unstall.runfile.codes import CallFlag, CallKind, TimeKind
from unstall.runfile.writer import StreamWriter

RUN, BENCHMARK, HISTORY = (TESTS / "fixtures" / name for name in ("format-1", "benchmark-1", "history-1"))


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run the command line in this process, which saves its start. It returns the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["unstall", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    return run


def html_of(folder):
    return unstall.render(unstall.load(folder), "html")


def data_in(page):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def titles_in(page):
    return re.findall(r"<h2>(.*?)</h2>", page)


def test_a_run_opens_on_its_verdict_and_then_has_each_part():
    page = html_of(RUN)
    assert page.index(unstall.load(RUN).reason) < page.index("<h2>")
    assert {"Timeline", "Flame graph", "Source", "Loaders", "Program"} <= set(titles_in(page))
    track = data_in(page)[0]["tracks"][0]
    assert sum(track["loop"]["batches"]) == unstall.load(RUN).loaders[0].batches
    assert [lane["title"] for lane in track["workers"]] == ["worker 0"]  # it was started anew for the second epoch


def test_a_million_batches_keep_their_totals_and_their_one_spike(tmp_path):
    report = unstall.load(plant(tmp_path, 1_000_000, {731_204: 40}))
    page = unstall.render(report, "html")
    (track,) = data_in(page)[0]["tracks"]
    loop = track["loop"]
    alone = [at for at, calls in enumerate(loop["calls"]) if calls == 1 and loop["busy"][at] == 40_000]
    assert len(page.encode()) < 5e6
    assert [sum(loop["batches"][: at + 1]) for at in alone] == [731_204]
    assert sum(loop["batches"]) == 1_000_000
    assert sum(loop["busy"]) / 1e6 == pytest.approx(report.loaders[0].wait_seconds, rel=1e-5)
    assert [(stall["cause"], stall["length"]) for stall in track["stalls"]] == [("batch 731,204", 40_000)]
    rate, wait = track["curves"]
    assert max(wait["values"]) == 0.04 and np.median(rate["values"]) == pytest.approx(800, rel=0.01)


def test_many_ranks_share_one_budget_and_open_on_the_slowest(tmp_path):
    for rank in range(64):
        plant(tmp_path, 1600, {900: 5000} if rank == 41 else {}, rank=rank, workers=8)
    timeline = data_in(html_of(tmp_path))[0]
    lanes = [lane for track in timeline["tracks"] for lane in (track["loop"], *track["workers"])]
    assert len(lanes) == 64 * 9 and sum(len(lane["after"]) for lane in lanes) <= 100_000
    assert sum(sum(lane["batches"]) for lane in lanes) == 2 * 64 * 1600
    assert timeline["tracks"][timeline["first"]]["stalls"][0]["cause"] == "batch 900" and timeline["first"] == 41


@settings(max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=400), st.integers(16, 64))
def test_thinning_is_bounded_and_keeps_the_extremes(listed, limit):
    values = np.array(listed)
    kept, cuts = keep_extremes(values, limit), thinning.cuts(values, values[::-1], limit, np.zeros(0, int))
    assert len(kept) <= limit and {min(listed), max(listed)} <= set(values[kept].tolist())
    assert len(cuts) <= limit and cuts[0] == 0
    assert values[cuts[np.diff(cuts, append=len(values)) == 1]].max() == max(listed)


def test_the_flame_graph_has_the_planted_times(tmp_path):
    run = Synthetic(tmp_path)
    run.epoch(source := run.source(), [10] * 40, step=1)
    run.spend(source, "decode", cpu=100)
    run.spend(source, "read", cpu=60, blocked=240)
    flame = data_in(html_of(run.close()))[1]
    nodes = list(zip(*(flame[key] for key in ("depths", "names", "seconds", "blocked")), strict=True))
    assert nodes[1:] == [(1, "Set.__getitem__", 0.4, 0.24), (2, "read", 0.3, 0.24), (2, "decode", 0.1, 0)]


def test_a_background_thread_s_work_is_not_drawn_as_waiting(tmp_path):
    run = Synthetic(tmp_path)
    run.epoch(run.source(), [10] * 39 + [500], step=1, flags=CallFlag.OFF_MAIN | CallFlag.PROBED | CallFlag.MAIN_RAN)
    (track,) = data_in(html_of(run.close()))[0]["tracks"]
    assert (track["loop"]["kind"], track["stalls"], len(track["curves"])) == ("work", [], 1)


def test_memory_keeps_a_peak_between_two_readings_and_gpus_are_averaged(tmp_path):
    Synthetic(tmp_path).close()
    system = StreamWriter(str(tmp_path), "system")
    for at in range(20_000):
        system.add(layout.USAGE, at * MS, 1000, 9000 if at >= 12_345 else 1000, 0, 0, 0, 1)
    for gpu, busy in enumerate((20, 60)):
        system.add(layout.GPU, 0, gpu, busy, 0)
    system.flush()
    ((memory, gpus),) = data_in(html_of(tmp_path))[0]["hosts"].values()
    assert [time for time, value in zip(memory["times"], memory["values"], strict=True) if value > 1000] == [12_345_000]
    assert gpus["values"] == [40]


def test_a_run_that_was_cut_off_says_so_at_the_top(tmp_path):
    run = Synthetic(tmp_path)
    run.epoch(run.source(), [10] * 20, step=1, ending=None)
    run.call(run.source("Empty"), 99, CallKind.OPENED, 1)
    run.writer.flush()
    page = html_of(tmp_path)
    assert page.index("was cut off") < page.index("<h2>") and len(data_in(page)[0]["tracks"]) == 1


def test_the_line_at_fault_is_marked_and_a_later_edit_is_noticed(tmp_path):
    script = write(tmp_path / "train.py", "".join(f"line_{number} = '<b>'\n" for number in range(1, 30)))
    run = Synthetic(tmp_path / "run")
    run.epoch(source := run.source(), [10] * 20, step=1)
    at = {"function": "blur", "module": "train", "file": str(script), "short_file": "train.py", "origin": "user"}
    run.writer.event("frame", id=90, at={**at, "line": 12})
    run.writer.event("stack", id=91, frames=[90])
    for kind, stack in ((TimeKind.TOTAL_WALL, 0), (TimeKind.TOTAL_CPU, 0), (TimeKind.CPU, 91)):
        run.weigh(source, kind, 200, stack)
    page = html_of(run.close())
    assert "<mark><i>12</i>line_12 = &#x27;&lt;b&gt;&#x27;</mark>" in page
    assert "line_20" not in page and "newer than" not in page and str(tmp_path) not in page
    os.utime(script, (time.time() + 60,) * 2)
    assert "newer than the run" in html_of(run.folder)
    script.unlink()
    assert "The file is missing" in html_of(run.folder)


def test_only_plain_python_files_of_a_sane_size_are_read(tmp_path):
    (tmp_path / "link.py").symlink_to(write(tmp_path / "notes.txt", "private"))
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "folder.py").mkdir()
    (tmp_path / "large.py").write_bytes(b"#" * (3 << 20))
    (tmp_path / "binary.py").write_bytes(b"\xff\xfe\x00")
    for name in ("notes.txt", "link.py", "pipe.py", "folder.py", "large.py", "binary.py", "nul\0.py"):
        excerpt = read_excerpt(str(tmp_path / name), 1, None)
        assert excerpt.caution and not excerpt.lines, name
    (latin := tmp_path / "latin.py").write_bytes(b"# coding: latin-1\r\n\x0c\r\ncaf\xe9 = 1\r\n")
    assert read_excerpt(str(latin), 3, None).lines[2] == "café = 1"
    assert "no line 4" in read_excerpt(str(latin), 4, None).caution


def test_a_report_is_never_drawn_with_another_run_s_timeline(tmp_path):
    report = unstall.load(plant(tmp_path / "run", 50))
    assert data_in(unstall.render(pickle.loads(pickle.dumps(report)), "html"))
    assert "_origin" not in unstall.render(report, "json")
    assert "not loaded from a folder" in unstall.render(replace(report), "html")
    shutil.rmtree(tmp_path / "run")
    assert "does not exist" in unstall.render(report, "html")
    plant(tmp_path / "run", 50)
    page = unstall.render(report, "html")
    assert "another run" in page and not data_in(page) and report.reason in page


@pytest.mark.parametrize(
    ("words", "title"),
    [
        (("report", RUN), "Timeline"),
        (("report", BENCHMARK), "Configurations"),
        (("report", HISTORY), "Series"),
        (("compare", BENCHMARK), "Rankings"),
        (("history", "plot", HISTORY), "Series"),
        (("history", "list", HISTORY), "Series"),
    ],
)
def test_each_command_writes_its_page_and_prints_as_before(command, tmp_path, words, title):
    status, printed, said = command(*words, "--json", "--html", "out.html")
    assert (status, printed) == command(*words, "--json")[:2] and said.startswith("Wrote out.html")
    assert title in titles_in((tmp_path / "out.html").read_text())


def test_a_failed_gate_has_its_page_too(command, tmp_path):
    for name, level in (("old", 100), ("new", 50)):
        write(tmp_path / f"{name}.json", json.dumps([{"name": "a", "speed": level + at} for at in range(5)]))
    assert command("check", "new.json", "--against", "old.json", "--metric", "speed:higher", "--html", "a")[0] == 3
    assert "Regressed</h1>" in (tmp_path / "a").read_text()


def test_the_three_outputs_combine(command, tmp_path):
    status, printed, _ = command("report", RUN, "--json", "--html", "a.html", "--trace", "a.json")
    assert status == 0 and json.loads(printed)["schema"] == 1
    assert json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    assert sorted(os.listdir(tmp_path)) == ["a.html", "a.json"]
    assert command("report", RUN, "--html", "b", "--trace", "./b")[0] == 2


@pytest.mark.parametrize(("option", "other"), [("--html", "--trace"), ("--trace", "--html")])
def test_only_its_own_earlier_output_is_replaced_without_force(command, tmp_path, option, other):
    file = write(tmp_path / "out", '{"traceEvents":[], "by": "unstall"}')
    status, printed, said = command("report", RUN, option, "out")
    assert (status, printed) == (2, "") and "--force" in said and "by" in file.read_text()
    assert [command("report", RUN, *words)[0] for words in ((option, "out", "--force"), (option, "out"))] == [0, 0]
    assert command("report", RUN, other, "out")[0] == 2


@pytest.mark.parametrize("option", ["--html", "--trace"])
def test_a_place_that_cannot_be_written_is_refused_before_the_work(command, tmp_path, option):
    os.mkfifo(tmp_path / "pipe")
    for name, expected in (("absent/out", 1), (".", 2), ("pipe", 2), ("", 2), ("-", 2), ("new/", 2)):
        status, printed, said = command("report", RUN, option, name, "--force")
        assert (status, printed) == (expected, "") and "Choose" in said
    assert os.listdir(tmp_path) == ["pipe"]


def test_a_write_that_fails_halfway_leaves_the_old_file(tmp_path):
    file = write(tmp_path / "out", "old")
    with pytest.raises(RunFileError, match="No space"), cli.outputs.whole(file) as draft:
        draft.write("half")
        raise OSError(28, "No space left on device")
    assert file.read_text() == "old" and os.listdir(tmp_path) == ["out"]


def test_a_trace_needs_one_run(command):
    status, _, said = command("report", BENCHMARK, "--trace", "out")
    assert status == 2 and f"{BENCHMARK}/trials/0001" in said
    assert command("report", BENCHMARK / "trials" / "0001", "--trace", "out")[0] == 0
    assert command("report", HISTORY, "--trace", "out")[0] == 2
