"""`unstall emulate` from its command line: in this process, in a new one, and under MPI."""

import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import yaml
from emulating import call_emulate, command, emulate, emulate_in_process, items_read, result, small_arguments
from support import TESTS, wait_until, write

import unstall
from unstall.capture.launcher.resources import machine
from unstall.emulate import find_max
from unstall.emulate.ranks import Ranks

FIXTURES = TESTS / "fixtures"


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    """Run every phase once, with preprocessing that takes ten times as long as a step."""
    folder = tmp_path_factory.mktemp("full_run")
    phases = {"workflow__evaluation": True, "workflow__checkpoint": True, "checkpoint__steps_between_checkpoints": 10}
    done = emulate(folder, "--json", reader__preprocess_time=0.01, **phases)
    return SimpleNamespace(folder=folder, out=folder / "out", log=done.stderr, report=json.loads(done.stdout))


def test_a_run_writes_the_files_of_dlio(full_run):
    assert "Ending epoch 2 - 16 steps completed" in full_run.log and "Generation done" in full_run.log
    assert "page cache" in (full_run.out / "dlio.log").read_text()
    saved = full_run.out / ".hydra"
    assert {path.name for path in saved.iterdir()} == {"config.yaml", "hydra.yaml", "overrides.yaml"}
    assert "++workload.reader.preprocess_time=0.01" in yaml.safe_load((saved / "overrides.yaml").read_text())
    steps = result(full_run.folder, "0_output.json")["2"]["compute"]
    assert {name: len(times) for name, times in steps.items()} == {"block1": 10, "block2": 6, "eval": 8}
    assert min(steps["block1"]) >= 0.0018  # A step may be a tenth shorter to make up for an earlier one.
    checkpoints = sorted(path.name for path in (full_run.folder / "checkpoints").iterdir())
    assert checkpoints == ["global_epoch1_step10", "global_epoch2_step10"]


def test_a_run_is_also_an_ordinary_profile(full_run):
    report = full_run.report
    counts = [(loader["name"], loader["role"], loader["batches"], loader["samples"]) for loader in report["loaders"]]
    assert counts == [("small train", "train", 32, 64), ("small valid", "eval", 16, 16)]
    assert report["complete"]
    assert "preprocess" in [stage["name"] for stage in report["loaders"][0]["stages"]]
    percent = result(full_run.folder)["metric"]["train_au_mean_percentage"]
    assert 100 * report["emulation"]["utilisation"] == pytest.approx(percent)


def test_findings_advise_in_the_terms_of_the_workload(full_run):
    remedies = {finding["code"]: finding["remedy"] for finding in full_run.report["findings"]}
    assert remedies and "storage-latency" not in remedies
    assert all(re.search(r"workload|reader\.|host", remedy) for remedy in remedies.values()), remedies


def test_the_postprocessor_reads_a_run(full_run):
    path = call_emulate(full_run.folder, "postprocess", "--output_folder=out").stdout.strip()
    assert path == "out/DLIO_small_report.txt" and "Epoch 2" in (full_run.folder / path).read_text()


@pytest.mark.parametrize(("loader", "workers"), [("builtin", 0), ("builtin", 3), ("pytorch", 0), ("pytorch", 2)])
def test_each_epoch_reads_every_sample_once_in_a_new_order(tmp_path, monkeypatch, loader, workers):
    monkeypatch.setenv("DFTRACER_ENABLE", "1")
    reader = {"reader__data_loader": loader, "reader__read_threads": workers, "reader__sample_shuffle": "seed"}
    emulate_in_process(tmp_path, **reader)
    [first], [second] = items_read(tmp_path).values()
    assert sorted(first) == sorted(second) == list(range(32)) and first != second
    report = unstall.load(tmp_path / "out")
    assert (report.loaders[0].samples, report.loaders[0].num_workers) == (64, workers)
    assert report.loaders[0].duplicate_fraction is None and "duplicate-samples" not in report.unchecked
    epoch_bytes = sum(path.stat().st_size for path in (tmp_path / "data/train").iterdir())
    rates = [epoch_bytes / sum(result(tmp_path, "0_output.json")[epoch]["proc"]["block1"]) for epoch in "12"]
    assert report.emulation.read_bytes_per_second == pytest.approx(np.mean(rates))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "loader"), [(2, "pytorch"), (4, "builtin")])
def test_real_ranks_share_the_files_and_write_one_result(tmp_path, monkeypatch, ranks, loader):
    monkeypatch.setenv("DFTRACER_ENABLE", "1")
    phases = {"workflow__evaluation": True, "workflow__checkpoint": True, "model__parallelism__zero_stage": 1}
    done = emulate(tmp_path, ranks=ranks, reader__data_loader=loader, train__epochs=1, **phases)
    per_rank = 32 // ranks
    assert [samples[:per_rank] for samples in items_read(tmp_path)[1]] == np.arange(32).reshape(ranks, -1).tolist()
    assert result(tmp_path)["num_accelerators"] == ranks
    assert len(list((tmp_path / "checkpoints").glob("*/model_states-*.pt"))) == ranks
    report = unstall.load(tmp_path / "out")
    samples = {loader.rank: loader.samples for loader in report.loaders if loader.role == "train"}
    assert samples == dict.fromkeys(range(ranks), per_rank)
    assert report.complete and done.stdout.count("Emulated small") == 1


@pytest.fixture
def damaged_data(tmp_path):
    emulate_in_process(tmp_path, workflow__train=False)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {".hydra", "dlio.log"}
    (tmp_path / "data/train/img_20_of_32.npz").write_bytes(b"")
    return tmp_path


@pytest.mark.parametrize("loader", ["builtin", "pytorch"])
def test_a_worker_reports_a_damaged_file(damaged_data, loader):
    done = emulate_in_process(damaged_data, status=1, workflow__generate_data=False, reader__data_loader=loader)
    assert re.search(r"error: data/train/img_20_of_32.npz is not a whole npz file", done.stderr)


@pytest.mark.slow
def test_a_failure_under_mpi_ends_every_rank_with_one_message(damaged_data):
    done = emulate(damaged_data, ranks=2, status=1, workflow__generate_data=False)
    assert re.search(r"error: Rank 1 on .*img_20_of_32.npz", done.stderr)
    assert emulate(damaged_data, ranks=2, status=2, reader__batch_size=17).stderr.count("too few for 2 ranks") == 1


@pytest.mark.parametrize("victim", ["worker", "loop"])
def test_a_killed_process_leaves_none_behind(tmp_path, victim):
    words = command(tmp_path, reader__read_threads=2, train__epochs=10_000)
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Ending epoch 1 " in line)
        loop = psutil.Process(process.pid)
        workers = [child for child in loop.children() if child.cmdline() == loop.cmdline()]
        (workers[0] if victim == "worker" else loop).kill()
        stderr = process.stderr.read()

    def is_alive(worker):
        try:
            return worker.status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_alive, workers)))
    assert len(workers) == 2 and "Traceback" not in stderr
    assert victim == "loop" or (process.returncode, "A reader process ended with status -9" in stderr) == (1, True)


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"reader__batchsize": 4}, 2, "reader.batch_size"),
        ({"reader__batch_size": 33}, 2, "Give at least 33 files"),
        ({"train__total_training_steps": 17}, 2, "give 16 steps an epoch"),
        ({"framework": "tensorflow", "reader__data_loader": "dali"}, 1, "NVIDIA DALI"),
        ({"workflow__generate_data": False}, 1, "generate_data"),
        ({"dataset__num_files_train": 10**5, "dataset__record_length_bytes": 10**12}, 1, "free"),
        ({"workflow__checkpoint": True, "model__model_size_bytes": 10**15}, 1, "is free"),
    ],
)
def test_a_workload_that_cannot_run_is_refused_before_any_work(tmp_path, keys, status, message):
    assert emulate_in_process(tmp_path, status=status, **keys).stderr.count(message) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["small.yaml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--list --dry-run", "--list and --dry-run cannot be used together"),
        ("--ranks 4", "mpirun -np 4"),
        ("--list workload=x", "--list takes no workload"),
        ("--dry-run --json", "--dry-run has no JSON form"),
        ("--find-max --io", "--find-max leaves no run"),
    ],
)
def test_options_that_would_be_ignored_are_refused(tmp_path, arguments, message):
    assert message in call_emulate(tmp_path, *arguments.split(), status=2).stderr


def test_only_unstalls_own_results_are_replaced_and_only_with_force(tmp_path):
    theirs = write(tmp_path / "out" / "summary.json", "theirs")
    assert "unstall did not write it" in emulate_in_process(tmp_path, "--force", status=2).stderr
    notes = theirs.rename(tmp_path / "out" / "notes.txt")
    emulate_in_process(tmp_path, dataset__keep_files=False)
    assert not list(tmp_path.glob("data/**/*.npz"))
    assert "--force" in emulate_in_process(tmp_path, status=2).stderr
    emulate_in_process(tmp_path, "--force", train__total_training_steps=7, reader__data_loader="synthetic")
    assert unstall.load(tmp_path / "out").loaders[0].batches == 14
    assert notes.read_text() == "theirs"


def test_a_summary_that_a_profiled_program_wrote_is_kept(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "out")
    theirs = shutil.copy(FIXTURES / "emulation-1" / "summary.json", tmp_path / "out")
    assert "unstall did not write it" in emulate_in_process(tmp_path, "--force", status=2).stderr
    assert os.path.exists(theirs)


def test_checkpoints_alone_are_a_run_that_can_be_compared(tmp_path):
    keys = {"workflow__train": False, "workflow__generate_data": False, "workflow__checkpoint": True}
    keys |= {"checkpoint__num_checkpoints_write": 3, "checkpoint__num_checkpoints_read": 2}
    done = emulate_in_process(tmp_path, **keys)
    assert re.search("Checkpoints of 10 kB, saved at .* and loaded at", done.stdout)
    phases = re.findall(r"Checkpointing (\w+ \w+)", done.stderr)
    assert phases == ["write started", "write finished", "read started", "read finished"]
    parts = list(result(tmp_path, "per_epoch_stats.json")["1"])[3:]
    assert parts == ["ckpt1", "ckpt2", "ckpt3", "load_ckpt1", "load_ckpt2"]
    emulate_in_process(tmp_path, "-o", "other", **keys)
    assert unstall.compare(tmp_path / "out", tmp_path / "other").rankings[0].metric == "save_bytes_per_second"


@pytest.mark.slow
def test_an_object_store_is_read_and_its_secret_is_kept(tmp_path, s3):
    keys = {f"storage__storage_options__{key}": value for key, value in asdict(s3.storage_options).items() if value}
    keys |= {"storage__storage_type": "s3", "storage__storage_root": "bucket", "dataset__data_folder": tmp_path.name}
    done = emulate_in_process(tmp_path, train__epochs=1, reader__read_threads=2, workflow__checkpoint=True, **keys)
    assert unstall.load(tmp_path / "out").loaders[0].samples == 32
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "small.yaml"]
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert s3.storage_options.secret_access_key not in written.decode(errors="replace") + done.stdout + done.stderr


def test_a_dry_run_needs_nothing_and_prints_a_workload_file(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit_bytes", lambda: 10**11)
    text = call_emulate(tmp_path, "workload=resnet50_h100", "--dry-run", "--ranks", 8).stdout
    assert yaml.safe_load(text)["reader"]["batch_size"] == 400
    for words in (
        "5 epochs of 400 steps",
        "12,857 samples/s, or 1.5 GB/s",
        "at least 3,499 files",
        "tensorflow, mpi4py",
    ):
        assert words in text
    text = call_emulate(tmp_path, "workload=llama3_405b", "--dry-run").stdout
    assert "On 256 accelerators" in text and "Checkpoints: 10 to write and 10 to read, each 5.7 TB" in text
    assert list(tmp_path.iterdir()) == []
    assert "unet3d_h100" in call_emulate(tmp_path, "--list").stdout


def test_launchers_take_the_command_line_of_mlperf(tmp_path):
    small_arguments(tmp_path / "cfg" / "workload")
    write(tmp_path / "yaml.py", "raise SystemExit('a file in the working folder was imported')")
    folder = tmp_path / "my bin"
    call_emulate(tmp_path, "--launchers", folder)

    def launch(name, *words):
        return subprocess.run([folder / name, *words], cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    hydra = ("++hydra.run.dir=out", "++hydra.output_subdir=dlio_config")
    launch("dlio_benchmark", "workload=small", *hydra, "--config-dir=cfg")
    launch("dlio_postprocessor", "-of", "out", "-hf", "dlio_config")
    assert (tmp_path / "out" / "DLIO_small_report.txt").exists()
    query = "++workload.workflow.query=dataset.format"
    assert launch("dlio_benchmark_query", "workload=small", "-cd", "cfg", query) == "npz\n"
    theirs = write(folder / "dlio_benchmark", "theirs")
    call_emulate(tmp_path, "--launchers", folder, status=2)
    assert theirs.read_text() == "theirs"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_find_max_measures_each_attempt_with_more_ranks(tmp_path, ranks):
    arguments, keys = ("--find-max", "--json", "--ranks", 2), {"train__computation_time": 0.01, "metric__au": 1e-6}
    if ranks == 1:
        done = emulate_in_process(tmp_path, *arguments, **keys)
    else:
        done = emulate(tmp_path, *arguments, ranks=ranks, **keys)
    capacity = json.loads(done.stdout)
    assert (capacity["accelerators"], capacity["limit"]) == (2, "ranks")
    assert [attempt["accelerators"] for attempt in capacity["attempts"]] == [1, 2]
    for attempt in capacity["attempts"]:
        assert 0 < attempt["samples_per_second"] <= attempt["accelerators"] * 2 / 0.009
        assert attempt["read_bytes_per_second"] > 0


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
def test_each_attempt_of_find_max_evicts_the_files_that_it_will_read(tmp_path, monkeypatch):
    evicted = []
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, *_: evicted.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(find_max, "run_forked", lambda measure, _: [measure(Ranks())])
    emulate_in_process(tmp_path, "--find-max", "--ranks", 1, reader__read_threads=0)
    assert sorted(evicted) == sorted(path.stat().st_ino for path in (tmp_path / "data/train").iterdir())


def test_find_max_does_not_blame_the_storage_for_slow_preprocessing(tmp_path):
    keys = {"reader__preprocess_time": 0.005, "reader__read_threads": 0, "dataset__num_files_train": 16}
    text = emulate_in_process(tmp_path, "--find-max", metric__au=0.999, **keys).stdout
    assert "preprocessing cannot feed one accelerator" in text


def test_a_stored_run_gives_a_workload_with_its_sizes_and_times(tmp_path):
    text = call_emulate(tmp_path, "--from", FIXTURES / "format-1").stdout
    assert text.startswith("# From a run on 1 accelerator that took 77 samples/s on each, and waited for data 85%")
    workload = yaml.safe_load(text)
    sizes = {"num_files_train": 48, "record_length_bytes": 1014, "record_length_bytes_resize": 32}
    assert workload["dataset"] == {"data_folder": "data/profiled", "format": "npy", **sizes}
    assert workload["reader"] == {
        "data_loader": "pytorch",
        "batch_size": 4,
        "sample_shuffle": "seed",
        "preprocess_time": {"type": "gamma", "shape": 12.7, "scale": 0.000731},
        "preprocess_cpu_time": {"type": "gamma", "shape": 12.7, "scale": 1.83e-05},
    }
    step_time = {"type": "gamma", "shape": 20.8, "scale": 0.000299}
    assert workload["train"] == {"epochs": 2, "computation_time": step_time, "computation_cores": 0.18}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_profiled_run_becomes_a_workload_without_its_names(tmp_path, sharded):
    for number in range(1 if sharded else 200):
        (tmp_path / f"secret_{number}").write_bytes(bytes(50_000 * (200 if sharded else 1)))

    def read_sample(shard, number):
        data = shard.read(50_000) if sharded else (tmp_path / f"secret_{number}").read_bytes()
        time.sleep(0.002)
        return np.frombuffer(data[:20_000], "u1")

    def secret_batches():
        with open(tmp_path / "secret_0" if sharded else os.devnull, "rb", buffering=0) as shard:
            for step in range(50):
                yield np.stack([read_sample(shard, 4 * step + position) for position in range(4)])

    with unstall.record(tmp_path / "run"):
        for _ in unstall.watch(secret_batches()):
            time.sleep(0.005)
    call_emulate(tmp_path, "--from", "run", "-o", "derived.yaml")
    text = (tmp_path / "derived.yaml").read_text()
    assert "secret" not in text and str(tmp_path) not in text
    workload = yaml.safe_load(call_emulate(tmp_path, "workload=derived.yaml", "--dry-run").stdout)
    dataset, reader = workload["dataset"], workload["reader"]
    assert (dataset["num_files_train"], dataset["num_samples_per_file"]) == ((1, 200) if sharded else (200, 1))
    assert dataset["record_length_bytes"] == pytest.approx(50_000, rel=0.05)
    assert dataset["record_length_bytes_resize"] == 20_000
    assert (reader["batch_size"], reader["read_threads"], reader["read_type"] == "memory") == (4, 0, sharded)
    assert "--force" in call_emulate(tmp_path, "--from", "run", "-o", "derived.yaml", status=2).stderr
