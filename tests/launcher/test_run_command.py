"""Under `unstall run` the program stays its own, and bad requests are refused."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import venv

import psutil
import pytest
from in_process import call_cli
from launching import run_quietly
from support import UNSTALL, cli, profile, wait_until, write

ECHO = """
import json, sys
print("to stderr", file=sys.stderr)
print(json.dumps([sys.argv[1:], sys.stdin.read(), sys.path, __name__]))
sys.exit(7)
"""
ARGUMENTS = ["-o", "x", "--", "--help", "-m", "two words", ""]


@pytest.mark.parametrize(
    ("plain", "profiled"),
    [(["echo.py"], ["echo.py"]), (["-m", "echo"], ["-m", "echo"]), (["echo.py"], ["--", sys.executable, "echo.py"])],
)
def test_arguments_streams_path_and_status_are_the_programs(tmp_path, plain, profiled):
    write(tmp_path / "echo.py", ECHO)
    alone = subprocess.run(
        [sys.executable, *plain, *ARGUMENTS], capture_output=True, text=True, cwd=tmp_path, input="typed"
    )
    outcome = run_quietly(tmp_path, *profiled, *ARGUMENTS, status=7, input="typed")
    assert outcome.stdout == alone.stdout and outcome.printed[:2] == [ARGUMENTS, "typed"]
    report = outcome.report
    assert (outcome.stderr, report.exit_status, report.complete, report.verdict) == (
        "to stderr\n",
        7,
        True,
        "inconclusive",
    )
    assert report.command[1:] == (*plain, *ARGUMENTS) and (report.command[0] == "python") == (profiled[0] != "--")


def test_a_run_gets_a_folder_of_its_own_a_report_and_no_secrets(tmp_path):
    write(tmp_path / "train.py", "pass")
    secrets = ["--hf-token", "SECRET", "--api_key=SECRET", "--set=password=SECRET", "s3://me:SECRET@bucket"]
    harmless = ["--set=lr=1", "--tokenizer", "gpt2"]
    done = cli("run", "train.py", *secrets, *harmless, cwd=tmp_path, env={"K": "SECRET"})
    [folder] = (tmp_path / "unstall-runs").iterdir()
    assert f"unstall report unstall-runs/{folder.name}" in done.stderr and "--source" in done.stderr
    assert all(b"SECRET" not in path.read_bytes() for path in folder.iterdir())
    assert json.loads((folder / "unstall-run.json").read_text())["command"][-3:] == harmless


def test_another_sitecustomize_runs_and_a_program_may_record_a_part_of_itself(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", "GREETING = 'hello'")
    source = """
        import sitecustomize, unstall
        list(unstall.watch(range(3), name="outer"))
        with unstall.record("inner"):
            list(unstall.watch(range(5)))
        list(unstall.watch(range(2), name="after"))
        print(sitecustomize.GREETING)
    """
    outcome = run_quietly(tmp_path, write(tmp_path / "train.py", source), env={"PYTHONPATH": str(tmp_path / "site")})
    assert (outcome.stdout, [loader.batches for loader in outcome.report.loaders]) == ("hello\n", [3, 2])
    assert str(tmp_path / "inner") in outcome.report.notes[0]
    [inner] = json.loads(call_cli("report", tmp_path / "inner", "--json").stdout)["loaders"]
    assert inner["batches"] == 5


def test_an_environment_without_unstall(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    script = write(tmp_path / "train.py", "def get_batch():\n    return [1, 2]\nfor _ in range(9):\n    get_batch()")
    assert run_quietly(tmp_path, "--source", "get_batch", "--", "bare/bin/python", script).loader.samples == 18


def test_totals_include_short_lived_children_and_the_report_says_when_nothing_reported_in(tmp_path):
    source = """
        import os, time
        if not os.fork():
            with open("/dev/zero", "rb") as zeros:
                zeros.read(100_000_000)
            while time.process_time() < 0.2:
                pass
            os._exit(0)
        os.wait()
    """
    report = run_quietly(tmp_path, "--", sys.executable, "-I", write(tmp_path / "train.py", source)).report
    assert 100e6 <= report.io.read_bytes < 105e6 and 0.19 < report.cpu.seconds <= report.seconds * 2 + 0.1
    assert 100e6 < report.memory.peak_bytes < 250e6
    assert report.verdict == "inconclusive" and "No Python process reported in" in report.reason


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Nothing to run"),
        (["-m"], 2, "Nothing to run"),
        (["missing.py"], 2, "missing.py does not exist. Check the path."),
        (["env", "python"], 2, "unstall run -- env python"),
        (["job.sh"], 2, "unstall run -- bash job.sh"),
        (["notes.ipynb"], 2, "Use unstall.record() in it."),
        (["--", "no-such-command"], 2, "not a command"),
        (["--", "train.py"], 2, "Leave out the --"),
        (["--source", "get batch", "train.py"], 2, "not a function's name"),
        (["-o", "train.py", "train.py"], 2, "is a file"),
        (["-o", "/proc/nowhere", "train.py"], 1, "Cannot write a run to /proc/nowhere"),
    ],
)
def test_a_bad_request_is_refused_before_anything_starts(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("unstall.capture.launcher.launch.run_program", lambda *_, **__: pytest.fail("it started"))
    monkeypatch.setattr("unstall.capture.launcher.launch.exec_unrecorded", lambda *_: pytest.fail("it started"))
    files = {write(tmp_path / name, "") for name in ("train.py", "job.sh", "notes.ipynb")}
    done = call_cli("run", *arguments)
    assert (done.returncode, done.stdout, set(tmp_path.iterdir())) == (status, "", files)
    assert message in done.stderr


def test_a_run_is_replaced_only_with_force_and_the_program_may_empty_its_folder(tmp_path, monkeypatch):
    empties_its_folder = """
        import glob, os, shutil, time, unstall
        while not glob.glob("run/system-*"):  # a real program's imports take longer than the monitor's start
            time.sleep(0.01)
        shutil.rmtree("run")
        os.mkdir("run")
        open("run/manifest.json", "x").write("{}")
        list(unstall.watch(range(9)))
    """
    write(tmp_path / "train.py", empties_its_folder)
    first = run_quietly(tmp_path, "train.py", "first")
    assert first.loader.batches == 9
    assert "--force" in run_quietly(tmp_path, "train.py", status=2).stderr
    monkeypatch.chdir(tmp_path)
    assert call_cli("run", "-o", "run", "--force", "missing.py").returncode == 2 and first.report.command[-1] == "first"
    assert run_quietly(tmp_path, "--force", "--", "true").report.command == ("true",)
    assert (tmp_path / "run/manifest.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("closed", "options"),
    [((0, 1, 2), ()), ((1,), ("--live",)), pytest.param((0, 2), ("--live",), marks=pytest.mark.slow)],
)
def test_closed_streams_stay_closed_for_the_program(tmp_path, closed, options):
    source = """
        import json, sys, unstall
        list(unstall.watch(range(9)))
        json.dump([n for n, s in enumerate((sys.stdin, sys.stdout, sys.stderr)) if s is None], open("closed", "w"))
        sys.exit(7)
    """
    write(tmp_path / "train.py", source)
    outcome = profile(
        tmp_path / "run", *options, "train.py", status=7, cwd=tmp_path, preexec_fn=lambda: list(map(os.close, closed))
    )
    assert (outcome.loader.batches, json.loads((tmp_path / "closed").read_text())) == (9, list(closed))
    assert "Traceback" not in outcome.stderr


@pytest.mark.parametrize("stderr", ["full", pytest.param("unread", marks=pytest.mark.slow)])
def test_a_report_that_cannot_be_written_leaves_the_status(tmp_path, stderr):
    reader, unread = os.pipe()
    os.close(reader)
    with open("/dev/full" if stderr == "full" else unread, "w") as file:
        assert subprocess.run([*UNSTALL, "run", "--", "sh", "-c", "exit 7"], cwd=tmp_path, stderr=file).returncode == 7


@pytest.mark.parametrize(
    ("limit", "options"), [(0, ["--io"]), (1024, []), pytest.param(1024, ["--io"], marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("without_bytecode")
def test_the_program_runs_under_any_file_size_limit(run_source, limit, options):
    outcome = run_source(
        "import sys, unstall; print(sum(unstall.watch(range(2000)))); sys.exit(7)",
        options=options,
        status=7,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert outcome.printed == 1_999_000
    assert outcome.stderr.count("unstall: warning") == 1 and "Traceback" not in outcome.stderr


SEEDED = """
import hashlib, random, sys
import numpy as np, torch

class Noisy(torch.utils.data.Dataset):
    own = np.random.default_rng(0), torch.Generator()
    def __len__(self):
        return 200
    def __getitem__(self, index):
        sum(range(20_000))
        noise = torch.rand(1, generator=self.own[1]) + self.own[0].random()
        return torch.randn(8) + random.random() + np.random.rand() + noise, index % 2

random.seed(0), np.random.seed(0), torch.manual_seed(0)
model, digest = torch.nn.Linear(8, 2), hashlib.sha256()
for workers in (0, 2, 0):
    for inputs, labels in torch.utils.data.DataLoader(Noisy(), 8, shuffle=True, num_workers=workers):
        loss = torch.nn.functional.cross_entropy(model(torch.dropout(inputs, 0.1, True)), labels)
        model.zero_grad(), loss.backward()
        model.weight.data -= 0.1 * model.weight.grad
        digest.update(inputs.numpy().tobytes() + loss.detach().numpy().tobytes())
print(digest.hexdigest(), random.random(), np.random.rand(), torch.rand(1).item())

if "compile" in sys.argv:
    graphs = []
    step = torch.compile(lambda x: (x @ x.T).sum(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for batch in torch.utils.data.DataLoader(torch.ones(8000, 64), 4):
        step(batch)
    print(len(graphs))
"""


@pytest.mark.slow
def test_training_is_bit_identical_and_a_compiled_step_is_compiled_once(tmp_path):
    outcome = run_quietly(tmp_path, write(tmp_path / "train.py", SEEDED), "compile")
    alone = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (outcome.stdout, outcome.stderr) == (alone.stdout + "1\n", "")
    assert sorted(loader.samples for loader in outcome.report.loaders) == [600, 8000]


@pytest.mark.slow
def test_ranks_that_the_script_starts_and_their_workers(tmp_path):
    source = """
        import multiprocessing, time

        class Slow:
            def __len__(self):
                return 40
            def __getitem__(self, index):
                time.sleep(0.01)
                return index

        def train(rank, meeting):
            import torch, torch.distributed as dist
            dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
            list(torch.utils.data.DataLoader(Slow(), 4, num_workers=rank, multiprocessing_context=[None, "fork"][rank]))
            dist.destroy_process_group()

        if __name__ == "__main__":
            for rank in range(2):
                multiprocessing.get_context("spawn").Process(target=train, args=(rank, f"file://{__file__}.x")).start()
    """
    report = run_quietly(tmp_path, write(tmp_path / "train.py", source), env={"GLOO_SOCKET_IFNAME": "lo"}).report
    assert [(loader.rank, loader.samples) for loader in report.loaders] == [(0, 40), (1, 40)] and report.complete
    assert all("train.py:7" in {stage.location for stage in loader.stages} for loader in report.loaders)


@pytest.mark.slow
def test_the_recorders_memory_is_flat(tmp_path):
    source = """
        import itertools, unstall
        batches, peaks = iter(unstall.watch(itertools.repeat([1]))), []
        for count in (400_000, 800_000):
            next(itertools.islice(batches, count - 1, None))
            peaks.append(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
        print(peaks[1] - peaks[0])
    """
    outcome = run_quietly(tmp_path, write(tmp_path / "train.py", source))
    assert outcome.printed < 12_000 and outcome.loader.batches == 1_200_000


LEAVES_CHILDREN = """
    import os, signal, time
    from unstall.runfile.writer import StreamWriter
    for kind in ("worker", None):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            if kind:
                time.sleep(0.05)  # a process's start is known only to a clock tick, and must precede its last write
                StreamWriter("run", kind).flush()
            os.closerange(0, writer + 1)
            time.sleep(60)
            os._exit(0)
        os.close(writer), os.read(reader, 1)
        print(pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_workers_of_a_killed_trainer_are_ended_and_its_other_children_are_not(tmp_path):
    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    outcome = run_quietly(tmp_path, write(tmp_path / "train.py", LEAVES_CHILDREN), status=-signal.SIGKILL)
    worker, other = map(int, outcome.stdout.split())
    assert is_running(other)
    os.kill(other, signal.SIGKILL)
    wait_until(lambda: not is_running(worker), seconds=20)
