"""`--csv`: scspeedtest's columns, and a file that never loses a row."""

import csv
import io
import multiprocessing

import pytest
from support import TESTS, cli

import unstall
from unstall.common.sheets import append_rows
from unstall.report.breakdown import COLUMNS

HEADER = (
    "Run_Name,Run_Number,Epoch,Batches,Samples,Samples_per_sec,Peak_Memory_MB,Average_Memory_MB,Total_Time_s,"
    "Warmup_Time_s,Warmup_Samples,Warmup_Batches,Total_Speed_With_Warmup_Samples_per_sec,Dataset_Path,"
    "Madvise_Interval,Max_Time_Seconds,Shuffle,Dataset_Instantiation_Time_s,Dataloader_Instantiation_Time_s,"
    "Peak_Instantiation_Memory_MB,Batches_per_sec"
)
OLD = "old,1,1,10,80,12.5" + "," * 15
NEW = {"Run_Name": "né", "Samples_per_sec": 2.5}


def test_a_row_for_each_repeat_and_epoch(tmp_path):
    factory = f"{TESTS / 'programs' / 'factories.py'}:sleepy"
    options = "--repeat 2 --epochs 2 --warmup-batches 3 --set batches=10 --max-time 9 --csv out/x --data ."
    assert cli("bench", factory, *options.split(), cwd=tmp_path).returncode == 0
    lines = (tmp_path / "out" / "x_detailed_breakdown.csv").read_text().splitlines()
    assert lines[0] == HEADER
    keys = ("Run_Number", "Epoch", "Batches", "Samples", "Warmup_Batches", "Warmup_Samples")
    rows = list(csv.DictReader(lines))
    assert [" ".join(row[key] for key in keys) for row in rows] == [
        f"{run} {epoch}" for run in (1, 2) for epoch in ("1 7 56 3 24", "2 10 80 0 0")
    ]
    row = rows[0]
    assert [row[key] for key in ("Madvise_Interval", "Shuffle", "Dataset_Path", "Max_Time_Seconds")] == [
        "7",
        "True",
        ".",
        "9.0",
    ]
    assert float(row["Samples_per_sec"]) == pytest.approx(
        56 / (float(row["Total_Time_s"]) - float(row["Warmup_Time_s"])), 1e-3
    )


@pytest.mark.parametrize(
    ("text", "encoding", "delimiter", "value"),
    [
        (f"{HEADER}\n{OLD}", "utf-8", ",", "2.5"),
        (f"{HEADER}\r\n{OLD}\r\n", "utf-8-sig", ",", "2.5"),
        (f"{HEADER}\r{OLD}\r", "utf-8", ",", "2.5"),
        (f"{HEADER}\n{OLD}\n".replace(",", ";").replace(".", ","), "utf-8", ";", "2,5"),
        (f"{HEADER}\n{OLD}\n".replace(",", ";"), "utf-8", ";", "2.5"),
        (f"{HEADER}\r\n{OLD}\r\n".replace(",", "\t"), "utf-16", "\t", "2.5"),
        (f"{HEADER}\n{OLD}\n".replace("old", "öld"), "cp1252", ",", "2.5"),
        ('"' + '","'.join(reversed(COLUMNS)) + '",,\n' + ",".join(OLD.split(",")[::-1]) + "\n", "utf-8", ",", "2.5"),
    ],
)
def test_a_file_that_a_spreadsheet_saved(tmp_path, text, encoding, delimiter, value):
    (path := tmp_path / "x.csv").write_bytes(before := text.encode(encoding))
    append_rows(path, COLUMNS, [NEW])
    assert path.read_bytes().startswith(before)
    old, new = csv.DictReader(io.StringIO(path.read_bytes().decode(encoding), newline=""), delimiter=delimiter)
    assert (old["Samples"], new["Run_Name"], new["Samples_per_sec"]) == ("80", "né", value)


@pytest.mark.parametrize("text", ["a,b\n1,2\n", f"{HEADER},Notes\n", f'{HEADER}\n"torn'])
def test_another_file_is_refused_untouched_before_the_benchmark(tmp_path, text):
    (path := tmp_path / "x_detailed_breakdown.csv").write_text(text)
    with pytest.raises(unstall.UnstallError, match="left as it is"):
        unstall.bench([[0]], csv=tmp_path / "x", folder=tmp_path / "bench")
    assert path.read_text() == text and not (tmp_path / "bench").exists()


def test_names_stay_text(tmp_path):
    append_rows(tmp_path / "x.csv", ["a", "b"], [{"a": "=1+1", "b": -1.5}, {"a": 'x,"y"\nz'}])
    assert list(csv.reader((tmp_path / "x.csv").read_text().splitlines()))[1:] == [["'=1+1", "-1.5"], ['x,"y" z', ""]]


def append_often(path, name):
    for number in range(30):
        append_rows(path, COLUMNS, [{"Run_Name": name, "Epoch": number, "Dataset_Path": "x" * 9000}] * 3)


def test_writers_at_once(tmp_path):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(append_often, [(tmp_path / "x.csv", name) for name in "abc"])
    rows = list(csv.DictReader((tmp_path / "x.csv").read_text().splitlines()))
    assert sorted((row["Run_Name"], int(row["Epoch"])) for row in rows) == sorted(
        (name, number) for name in "abc" for number in range(30) for _ in range(3)
    )


def test_any_run_can_be_exported(tmp_path):
    run = TESTS / "fixtures" / "format-1"
    assert cli("report", run, "--csv", tmp_path / "x").returncode == 0
    rows = list(csv.DictReader((tmp_path / "x_detailed_breakdown.csv").read_text().splitlines()))
    assert sum(int(row["Samples"]) for row in rows) == sum(loader.samples for loader in unstall.load(run).loaders)
