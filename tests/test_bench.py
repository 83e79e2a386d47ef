"""`unstall bench`, against planted costs and faults."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from noise import despite_noise
from support import TESTS, UNSTALL, cli, wait_until, write

import unstall
from unstall.capture.launcher.resources.process_tree import PreciseTreeMeter

FILE = TESTS / "programs" / "factories.py"
MB = 1 << 20


def named(*names):
    return [f"{FILE}:{name}" for name in names]


def bench(tmp_path, *factories, repeat=1, **options):
    factories = [named(one)[0] if isinstance(one, str) and ":" not in one else one for one in factories]
    return unstall.bench(*factories, repeat=repeat, folder=tmp_path / "bench", progress=False, **options)


@pytest.mark.alone
@despite_noise
def test_the_figures_of_a_planted_loader(tmp_path):
    result = bench(tmp_path, "sleepy", repeat=3, epochs=2, arguments={"first_ms": 200, "batches": 30})
    (one,) = result.loaders
    assert (one.batches, one.samples, one.epoch_count, len(one.repeats), one.cache) == (60, 480, 2, 3, "warm")
    assert one.first_batch_seconds == pytest.approx(0.21, abs=0.02)
    assert one.epochs[0].steady.samples_per_second == pytest.approx(8 / 0.0103, rel=0.08)
    assert one.samples_per_second == pytest.approx(480 / 1.02, rel=0.08)
    assert one.low < one.samples_per_second < one.high and one.steady.low < one.steady.samples_per_second
    assert one.wait_percentiles.p50 == pytest.approx(0.0103, rel=0.08)
    assert {stage.name for stage in one.stages[:3]} == {"sleepy", "read", "blur"}
    assert sum(stage.share for stage in one.stages) == pytest.approx(1)
    assert result.findings and result.complete and unstall.load(result) == result


def test_a_sweep_is_interleaved_in_fresh_processes_and_prints_one_report(tmp_path):
    options = ["--sweep", "batches=12,24", "--set", "label=a,b", "--repeat", "2", "--json", "-o", "out"]
    done = cli("bench", *named("quick"), *options, cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["schema"], report["complete"]) == (0, 1, True)
    assert [(x["name"], x["samples"], x["settings"]["label"]) for x in report["loaders"]] == [
        ("quick batches=12", 48, "a,b"),
        ("quick batches=24", 96, "a,b"),
    ]
    trials = sorted((tmp_path / "out" / "trials").iterdir())
    assert [unstall.load(trial).loaders[0].batches for trial in trials] == [12, 24, 24, 12]
    assert len({path.name.split("-")[2] for trial in trials for path in trial.glob("consumer-*")}) == 4
    assert "a loader may print" in done.stderr and "[4/4] quick batches=12" in done.stderr
    assert json.loads(cli("report", "out", "--json", cwd=tmp_path).stdout) == report


@pytest.mark.parametrize(
    ("limits", "warm", "steady"),
    [
        ({"max_batches": 9}, 2, 7),
        ({"warmup_batches": 5, "max_batches": 6}, 5, 6),
        ({"warmup_batches": 0}, 0, 12),
        ({"warmup_batches": 15, "epochs": 2}, 15, 9),
    ],
)
def test_warm_up_and_limits_in_batches(tmp_path, limits, warm, steady):
    (one,) = bench(tmp_path, "quick", **limits).loaders
    assert (one.warmup.batches if one.warmup else 0, one.steady.batches) == (warm, steady)


@despite_noise
def test_warm_up_and_limits_in_time(tmp_path):
    (one,) = bench(tmp_path, "endless", warmup_time=0.2, max_time=0.3).loaders
    assert (one.warmup.seconds, one.steady.seconds) == pytest.approx((0.2, 0.3), abs=0.03)


def test_an_endless_loader_without_limits_is_cut_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("unstall.benchmarking.loop.SECONDS_IF_UNSIZED", 0.1)
    (one,) = bench(tmp_path, iter(lambda: [time.sleep(0.002)] * 2, None), count_fn=len).loaders
    assert one.samples_per_second > 0 and any("had not ended after 0.1 s" in text for text in one.warnings)


def test_data_that_ends_during_warm_up_has_no_steady_figure(tmp_path):
    (one,) = bench(tmp_path, "quick", warmup_time=30, csv=tmp_path / "x").loaders
    assert (one.steady, one.samples, one.error) == (None, 48, None) and one.samples_per_second > 0
    assert "ended during warm-up" in one.warnings[0]
    (row,) = csv.DictReader((tmp_path / "x_detailed_breakdown.csv").read_text().splitlines())
    assert (row["Samples_per_sec"], row["Warmup_Samples"]) == ("", "48")


def test_each_failure_is_told_and_the_rest_is_kept(tmp_path):
    said = {
        "empty": "gave no batch",
        "hollow": "Every batch was empty",
        "hangs": "after batch 1; it was stuck in hangs (factories.py:",
        "raises": "ValueError in raises (factories.py:",
        "killed": "memory runs out",
        "crashes": "SIGSEGV in crashes (factories.py:",
        "nothing": "returned nothing",
        "reader": "--set path=VALUE",
        "quik": "Did you mean quick?",
    }
    done = cli("bench", *named(*said, "quick"), "--timeout", "3", "--repeat", "2", "--json", cwd=tmp_path)
    *failed, kept = json.loads(done.stdout)["loaders"]
    assert (done.returncode, kept["samples"], len(kept["repeats"]), kept["error"]) == (1, 48, 2, None)
    assert [one["error"] for one in failed if said[one["name"]] not in one["error"]] == []
    assert {one["samples_per_second"] for one in failed} == {None} and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"function": "churn", "where": "thread"}, "stuck in (dig|churn) "),
        ({"function": "doze"}, "stuck in doze "),
        ({"function": "deadlock"}, "stuck in deadlock "),
        ({"function": "deadlock", "where": "process"}, "stuck in deadlock "),
        ({"function": "fault", "beside": "churn"}, "SIGSEGV in fault "),
    ],
)
def test_a_hang_or_crash_is_placed_whatever_the_threads_do(tmp_path, arguments, said):
    (one,) = bench(tmp_path, "fails", arguments=arguments, timeout=1).loaders
    assert re.search(said, one.error), one.error


@despite_noise
def test_dataset_and_loader_are_measured_apart(tmp_path):
    result = bench(tmp_path, "over", dataset=named("table")[0], arguments={"table_mb": 120}, csv=tmp_path / "x")
    (one,) = result.loaders
    assert one.dataset_build.seconds >= 0.2 and one.loader_build.seconds >= 0.1
    kept = [build.kept_memory_bytes for build in (one.dataset_build, one.loader_build)]
    assert [*kept, one.peak_memory_bytes] == pytest.approx([120 * MB, 30 * MB, 150 * MB], rel=0.05)
    (row,) = csv.DictReader((tmp_path / "x_detailed_breakdown.csv").read_text().splitlines())
    assert float(row["Peak_Instantiation_Memory_MB"]) == pytest.approx(150, rel=0.02)


@despite_noise
def test_a_short_spike_is_seen_below_an_earlier_one(tmp_path):
    (one,) = bench(tmp_path, "spiky").loaders
    peaks = (one.loader_build.peak_memory_bytes, one.epochs[0].peak_memory_bytes)
    assert peaks == pytest.approx((200 * MB, 60 * MB), rel=0.05)


@despite_noise
def test_memory_that_forked_workers_share_counts_once_and_their_spikes_count(tmp_path):
    source = """
        import torch

        class Rows(torch.utils.data.Dataset):
            def __init__(self, spike):
                self.rows, self.spike = torch.ones(500 << 20, dtype=torch.uint8), spike
            def __len__(self):
                return 40
            def __getitem__(self, index):
                if index == 39:
                    bytearray(b"x") * (self.spike << 20)
                return int(self.rows[index << 20])

        def make(spike):
            return torch.utils.data.DataLoader(Rows(spike), batch_size=4, num_workers=2)
    """
    level, spiked = bench(tmp_path, f"{write(tmp_path / 'shared.py', source)}:make", sweep={"spike": [0, 100]}).loaders
    assert (level.num_workers, level.samples) == (2, 40)
    # Within 5%, plus up to 20 MB for each worker: what they have copied just by running depends on the moment.
    assert 475 * MB < level.peak_memory_bytes < 565 * MB
    assert 570 * MB < spiked.peak_memory_bytes < 670 * MB


@despite_noise
def test_count_fn_and_sync_fn(tmp_path):
    (one,) = bench(tmp_path, "quick", count_fn=named("three")[0], sync_fn=named("settle")[0]).loaders
    assert (one.samples, one.stages[0].name) == (36, "settle") and one.wait_percentiles.p50 >= 0.01


def test_cold_evicts_only_the_data_and_each_result_says_how_it_was_read(tmp_path):
    from unstall.benchmarking.trials import page_cache

    data, other = tmp_path / "data" / "a.bin", tmp_path / "other.bin"
    data.parent.mkdir()
    for path in (data, other):
        path.write_bytes(os.urandom(8 * MB))
    (data.parent / "link").symlink_to(data)
    options = {"arguments": {"path": str(data)}, "data": data.parent, "epochs": 2, "force": True}
    (warm,) = bench(tmp_path, "reader", **options).loaders
    assert (warm.cache, warm.data_bytes) == ("warm", 8 * MB)
    (cold,) = bench(tmp_path, "reader", cold=True, **options).loaders
    on_tmpfs = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip() == "tmpfs"
    assert [epoch.cache for epoch in cold.epochs] == ["warm" if on_tmpfs else "cold", "warm"]
    assert page_cache.cached_fraction(str(other)) == 1


def test_cold_says_when_it_did_not_work(tmp_path):
    import mmap

    (data := tmp_path / "a.bin").write_bytes(os.urandom(2 * MB))
    with data.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        bytes(mapped)
        (one,) = bench(tmp_path, "reader", arguments={"path": str(data)}, data="{path}", cold=True).loaders
    assert one.cache == "warm" and any("--cold did not work" in text for text in one.warnings)


def test_closures_get_a_process_and_live_iterables_do_not(tmp_path):
    size, here = 5, os.getpid()
    factories = {
        "closure": lambda: [[0] * (size + (os.getpid() == here))] * 9,
        "list": [[0] * 3] * 9,
        "generator": ([0] * 2 for _ in range(9)),
    }
    loaders = bench(tmp_path, factories, repeat=2, epochs=2).loaders
    assert [(one.samples, len(one.repeats)) for one in loaders] == [(90, 2), (54, 2), (18, 1)]
    assert ["calling process" in " ".join(one.warnings) for one in loaders] == [False, True, True]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_benchmark_keeps_what_ended_and_leaves_no_process(tmp_path, number):
    source = (
        f"import sys\nsys.path.append({str(FILE.parent)!r})\nfrom factories import *\ndef stuck(): return hangs('pid')"
    )
    write(tmp_path / "mine.py", source)
    command = [*UNSTALL, "bench", "mine.py:quick", "mine.py:stuck", "-o", "out", "--csv", "x"]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    trial = psutil.Process(int((tmp_path / "pid").read_text()))
    process.send_signal(number)
    shown = process.communicate()[0]
    wait_until(lambda: not trial.is_running() or trial.status() == psutil.STATUS_ZOMBIE)
    report = unstall.load(tmp_path / "out")
    assert (report.complete, [one.samples for one in report.loaders]) == (False, [48])
    if number == signal.SIGINT:
        assert process.returncode == 130 and "was stopped" in shown
        assert len((tmp_path / "x_detailed_breakdown.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.py:make", "missing.py does not exist"),
        ("FILE", "does not name a function"),
        ("FILE:quick --set batches", "KEY=VALUE"),
        ("FILE:quick --set a=1 --sweep a=1,2", "both set and swept"),
        ("FILE:quick --repeat 0", "repeat must be"),
        ("FILE:quick --max-time soon", "is not a time"),
        ("FILE:quick --cold", "--data PATH"),
        ("FILE:quick --data nowhere", "nowhere does not exist"),
        (f"FILE:quick {' '.join(f'--sweep {key}=1,2,3,4' for key in 'abcdef')}", "4,096 configurations"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(tmp_path, words, message):
    done = cli("bench", *words.replace("FILE", str(FILE)).split(), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and not list(tmp_path.iterdir())


def test_a_benchmark_is_replaced_only_with_force(tmp_path):
    bench(tmp_path, "quick", repeat=2)
    notes = write(tmp_path / "bench" / "trials" / "notes.txt", "mine")
    with pytest.raises(unstall.UnstallError, match="--force"):
        bench(tmp_path, "quick")
    assert len(bench(tmp_path, "quick", force=True).loaders[0].repeats) == 1
    assert len(unstall.load(tmp_path / "bench").loaders[0].repeats) == 1 and notes.read_text() == "mine"


def test_a_script_without_a_main_guard_may_benchmark_its_own_function(tmp_path):
    source = """
        import unstall
        SIZE = 3
        def make():
            return [[0] * SIZE] * 10
        print(unstall.bench(make, repeat=1).loaders[0].samples)
    """
    done = subprocess.run([sys.executable, write(tmp_path / "a.py", source)], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"30\n"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0,2.5,-1,1e-3", [0, 2.5, -1, 0.001]),
        ("true, False,none", [True, False, None]),
        ("a.h5ad,2024_01,007,1.2.3", ["a.h5ad", "2024_01", "007", "1.2.3"]),
        ("(1,2),[3,4],'5,6',none,auto", [(1, 2), [3, 4], "5,6", None, "auto"]),
    ],
)
def test_values_of_a_sweep(text, values):
    from unstall.cli.values import sweep

    assert sweep([f"k={text}"]) == {"k": values}


POOL = """
import multiprocessing, time

def work(seconds):
    time.sleep(seconds)
    return [0]

def make(seconds):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        yield from pool.imap(work, [seconds] * 60)
"""


@despite_noise
def test_a_spawned_pool_in_a_file_of_any_name(tmp_path):
    factory = f"{write(tmp_path / 'my 1st-loader.py', POOL)}:make"
    result = bench(tmp_path, factory, arguments={"seconds": 0.02})
    (one,) = result.loaders
    assert (one.samples, result.findings, one.memory_advice.savings) == (60, (), ())
    assert any("were not sampled" in warning for warning in one.warnings)


def test_memory_that_is_freed_during_a_reading_is_no_spike():
    source = "print(flush=True); input()\nwhile True: bytearray(b'x') * (40 << 20)"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        gauge = PreciseTreeMeter(program.pid)
        idle = gauge.read(exact=True).memory
        program.stdin.write(b"\n")
        program.stdin.flush()
        peak = max(gauge.read(exact=True).peak for _ in range(1000))
        program.kill()
    assert peak - idle == pytest.approx(40 * MB, abs=1.5 * MB)
