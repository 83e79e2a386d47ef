"""`unstall tune`, on loaders whose right settings are known."""

import json

import pytest
from noise import despite_noise
from support import cli, profile, write

import unstall
from unstall.runfile.trial import SampleFingerprints
from unstall.tuning import data_change, tuner

SOURCE = """
import time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        time.sleep(0.025)
        return torch.tensor([index, torch.randint(1 << 30, ()).item()])

def make():
    return torch.utils.data.DataLoader(Rows(), batch_size=4)
"""
THREADED = """
import time
from concurrent.futures import ThreadPoolExecutor

def load(index):
    time.sleep(0.05)
    return [f"sample {index}"]

def make(workers=1, mb=0):
    held = [bytearray(b"x") * (mb << 20) for _ in range(workers)]
    with ThreadPoolExecutor(workers or 1) as pool:
        ahead = [pool.submit(load, index) for index in range(workers or 1)]
        for index in range(len(ahead), 10**9):
            batch = ahead.pop(0).result()
            ahead.append(pool.submit(load, index))
            yield batch
"""


@pytest.mark.alone
@despite_noise
def test_the_fewest_workers_that_feed_the_step(tmp_path):
    write(tmp_path / "rows.py", SOURCE)  # a batch takes 100 ms, so a step of 40 ms needs three
    done = cli("tune", "rows.py:make", "--step-time", "40ms", "--trial-time", "1", "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (found["arguments"], found["fed"], found["data_change"]) == ("num_workers=3", True, "content")
    assert found["best"]["repeats"] == 2 and found["best"]["samples_per_second"] == pytest.approx(4 / 0.042, rel=0.08)
    assert len(found["attempts"]) <= 4 and unstall.load(found["path"]).complete


@despite_noise
def test_another_kind_of_loader_within_a_cap_on_memory(tmp_path):
    factory = f"{write(tmp_path / 'pool.py', THREADED)}:make"
    options = {"step_time": 0.01, "trial_time": 0.3, "progress": False, "folder": tmp_path / "out"}
    found = unstall.tune(factory, arguments={"mb": 40}, max_memory=100 << 20, **options)
    assert (found.settings, found.fed, found.data_change) == ({"workers": 2}, False, "none")
    assert found.best.peak_memory_bytes <= 100 << 20 and "within 105 MB" in unstall.render(found)


@despite_noise
def test_the_step_of_a_recorded_run(tmp_path):
    script = write(tmp_path / "a.py", "import time, unstall\nfor _ in unstall.watch([[0]] * 20): time.sleep(0.02)")
    seconds, on_cpu = tuner.step_of(profile(tmp_path / "run", script).folder)
    assert 0.02 <= seconds < 0.03 and on_cpu < 0.2


def test_what_cannot_be_tuned(tmp_path):
    with pytest.raises(unstall.UnstallError, match="--step-time"):
        unstall.tune(list)
    with pytest.raises(unstall.UnstallError, match="nothing to tune"):
        unstall.tune(lambda: [[0]] * 30, step_time=0.001, trial_time=0.05, folder=tmp_path)


@pytest.mark.parametrize(
    ("before", "after", "whole", "change"),
    [
        ("abcd", "abcd", True, "none"),
        ("abcd", "acbd", True, "order"),
        ("abcd", "abxy", True, "content"),
        ("abcd", "aabbccdd", True, "duplicates"),
        ("abcd", "abcdef", False, "none"),
        ("abcd", "axby", False, "order"),
        ("abcd", "axyz", False, "content"),
        ("abcd", "aabb", False, "duplicates"),
        ("", "", True, "unknown"),
    ],
)
def test_how_the_data_changed(before, after, whole, change):
    assert (
        data_change.between(*(SampleFingerprints(tuple(map(ord, text)), whole) for text in (before, after))) == change
    )


def test_the_step_is_no_hang_and_the_trials_have_no_total(tmp_path, monkeypatch, capsys):
    def make(num_workers=0):
        return [[1]] * 2

    monkeypatch.setattr(tuner, "_CONFIRMATIONS", 1)
    monkeypatch.setattr("unstall.benchmarking.process._POLL_SECONDS", 0.02)
    tuned = unstall.tune(make, step_time=0.8, timeout=0.6, trial_time=0.01, folder=tmp_path)
    assert tuned.fed and "[1] make" in capsys.readouterr().err
