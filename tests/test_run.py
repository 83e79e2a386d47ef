"""`unstall run`: the program stays its own, and bad requests are refused."""

import json
import os
import pty
import signal
import subprocess
import sys
import venv

import pytest
from noise import despite_noise
from pytest import approx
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
def test_arguments_streams_path_and_status_are_the_program_s(tmp_path, plain, profiled):
    write(tmp_path / "echo.py", ECHO)
    options = {"cwd": tmp_path, "input": "typed"}
    alone = subprocess.run([sys.executable, *plain, *ARGUMENTS], capture_output=True, text=True, **options)
    outcome = profile(tmp_path / "run", *profiled, *ARGUMENTS, status=7, **options)
    assert outcome.stdout == alone.stdout and outcome.printed[:2] == [ARGUMENTS, "typed"]
    assert outcome.stderr.startswith("to stderr\n")
    assert (outcome.report.exit_status, outcome.report.complete, outcome.report.verdict) == (7, True, "inconclusive")
    assert "--source" in outcome.stderr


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
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for workers in (0, 2, 0):
    for inputs, labels in torch.utils.data.DataLoader(Noisy(), 8, shuffle=True, num_workers=workers):
        loss = torch.nn.functional.cross_entropy(model(torch.dropout(inputs, 0.1, True)), labels)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        digest.update(inputs.numpy().tobytes() + loss.detach().numpy().tobytes())
print(digest.hexdigest(), random.random(), np.random.rand(), torch.rand(1).item())
"""


def test_batches_loss_and_random_state_are_bit_identical(tmp_path, run_source):
    outcome = run_source(SEEDED)
    alone = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert outcome.stdout == alone.stdout
    assert outcome.loader.samples == 600


def test_a_compiled_step_is_compiled_once(run_source):
    outcome = run_source("""
        import torch
        graphs = []
        step = torch.compile(lambda x: (x @ x.T).sum(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        for batch in torch.utils.data.DataLoader(torch.ones(16_000, 64), 4):
            step(batch)
        print(len(graphs))
    """)
    assert (outcome.printed, outcome.loader.samples) == (1, 16_000)
    assert outcome.stderr.startswith("\nRecorded. ")


def test_ranks_started_by_the_script_and_spawned_workers(run_source):
    outcome = run_source(
        """
        import time, torch, torch.distributed as dist

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 40
            def __getitem__(self, index):
                time.sleep(0.01)
                return index

        def train(rank, meeting):
            dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
            list(torch.utils.data.DataLoader(Slow(), 4, num_workers=rank))
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, (f"file://{__file__}.meeting",), nprocs=2)
    """,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    found = [(loader.rank, loader.samples, loader.stages[0].location) for loader in outcome.report.loaders]
    assert found == [(0, 40, "train.py:7"), (1, 40, "train.py:7")]
    assert outcome.report.complete


COUNTING = """
import pathlib, signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
pathlib.Path("ready").touch()
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
pathlib.Path("count").write_text(str(len(seen)))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(tmp_path, number, send):
    write(tmp_path / "count.py", COUNTING)
    with subprocess.Popen([*UNSTALL, "run", "count.py", str(+number)], cwd=tmp_path, start_new_session=True) as job:
        wait_until((tmp_path / "ready").exists)
        send(job.pid, number)
    assert (job.returncode, (tmp_path / "count").read_text()) == (0, "1")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_ctrl_c_on_a_terminal_arrives_once(tmp_path):
    write(tmp_path / "count.py", COUNTING)
    pid, terminal = pty.fork()
    if pid == 0:
        os.chdir(tmp_path)
        os.execv(sys.executable, [*UNSTALL, "run", "count.py", str(+signal.SIGINT)])
    wait_until((tmp_path / "ready").exists)
    os.write(terminal, b"\x03")
    assert (os.waitpid(pid, 0)[1], (tmp_path / "count").read_text()) == (0, "1")
    os.close(terminal)


def test_an_ignored_signal_stays_ignored(run_source):
    source = "import signal; print(int(signal.getsignal(signal.SIGHUP)), signal.pthread_sigmask(0, []))"
    outcome = run_source(source, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert outcome.stdout == "1 set()\n"


def test_another_sitecustomize_still_runs(tmp_path, run_source):
    write(tmp_path / "site" / "sitecustomize.py", "GREETING = 'hello'")
    source = "import sitecustomize, unstall; print(sitecustomize.GREETING, *unstall.watch([1]))"
    outcome = run_source(source, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (outcome.stdout, outcome.loader.batches) == ("hello 1\n", 1)


def test_an_environment_without_unstall(tmp_path):
    venv.create(tmp_path / "bare")
    script = write(tmp_path / "train.py", "def get_batch():\n    return [1, 2]\nfor _ in range(9):\n    get_batch()")
    outcome = profile(tmp_path / "run", "--source", "get_batch", "--", tmp_path / "bare/bin/python", script)
    assert outcome.loader.samples == 18


def test_it_says_when_nothing_reported_in(tmp_path):
    report = profile(tmp_path, "--", sys.executable, "-I", "-c", "pass").report
    assert report.verdict == "inconclusive" and "No Python process reported in" in report.reason


def test_record_inside_a_profiled_program(tmp_path, run_source):
    outcome = run_source("""
        import unstall
        list(unstall.watch(range(3), name="outer"))
        with unstall.record("inner") as inner:
            list(unstall.watch(range(5)))
        list(unstall.watch(range(2), name="after"))
        print(inner.report().loaders[0].batches)
    """)
    assert (outcome.printed, [loader.batches for loader in outcome.report.loaders]) == (5, [3, 2])
    assert str(tmp_path / "inner") in outcome.report.notes[0]


@despite_noise
def test_memory_counts_shared_pages_once_and_sees_a_spike(run_source):
    report = run_source("""
        import os, time
        held = bytearray(b"x") * 300_000_000
        for _ in range(3):
            if not os.fork():
                time.sleep(2.5)
                os._exit(0)
        time.sleep(1.5)
        len(bytearray(b"x") * 200_000_000)
        for _ in range(3):
            os.wait()
    """).report
    assert report.memory.peak_bytes == approx(510e6, rel=0.06)
    assert 200e6 < report.memory.average_bytes < 400e6


@despite_noise
def test_cpu_and_bytes_read_include_short_lived_children(run_source):
    report = run_source("""
        import os, time
        if not os.fork():
            with open("/dev/zero", "rb") as zeros:
                zeros.read(100_000_000)
            while time.process_time() < 0.7:
                pass
            os._exit(0)
        os.wait()
    """).report
    assert report.io.read_bytes == approx(100e6, rel=0.03)
    assert 0.69 < report.cpu.seconds < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Nothing to run"),
        (["missing.py"], "missing.py does not exist"),
        (["env", "python"], "unstall run -- env python"),
        (["--", "no-such-command"], "not a command"),
        (["--", "train.py"], "Leave out the --"),
        (["--source", "get batch", "train.py"], "not a function's name"),
        (["-o", "train.py", "train.py"], "is a file"),
    ],
)
def test_wrong_usage(tmp_path, arguments, message):
    write(tmp_path / "train.py", "print('ran')")
    done = cli("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_an_unwritable_folder_fails_before_the_program_starts(tmp_path):
    done = cli("run", "-o", "/proc/nowhere", write(tmp_path / "train.py", "print('ran')"))
    assert (done.returncode, done.stdout) == (1, "") and "Cannot write a run to /proc/nowhere" in done.stderr


def test_nothing_is_overwritten_by_accident(tmp_path):
    script = write(tmp_path / "train.py", "pass")
    profile(tmp_path / "run", script, "first")
    notes = write(tmp_path / "run" / "notes.txt", "mine")
    assert "--force" in profile(tmp_path / "run", script, status=2).stderr
    assert profile(tmp_path / "run", "--force", "missing.py", status=2).report.command[-1] == "first"
    assert profile(tmp_path / "run", "--force", script, "second").report.command[-1] == "second"
    foreign = write(tmp_path / "app" / "manifest.json", "{}")
    profile(foreign.parent, "--force", script)
    assert (notes.read_text(), foreign.read_text()) == ("mine", "{}")


def test_runs_get_folders_of_their_own_and_hold_no_secrets(tmp_path):
    write(tmp_path / "train.py", "pass")
    secrets = ["--hf-token", "SECRET", "--api_key=SECRET", "--set=password=SECRET", "s3://me:SECRET@bucket"]
    secrets += ["--set=lr=1", "--tokenizer", "gpt2"]
    for _ in range(2):
        assert (
            "unstall report unstall-runs/" in cli("run", "train.py", *secrets, cwd=tmp_path, env={"K": "SECRET"}).stderr
        )
    first, _ = (tmp_path / "unstall-runs").iterdir()
    assert all(b"SECRET" not in path.read_bytes() for path in first.iterdir())
    assert json.loads((first / "unstall-run.json").read_text())["command"][-3:] == secrets[-3:]


def test_the_recorder_s_memory_is_flat(run_source):
    outcome = run_source("""
        import itertools, json, resource, unstall
        batches, peaks = iter(unstall.watch(itertools.repeat([1]))), []
        for count in (500_000, 2_500_000):
            next(itertools.islice(batches, count - 1, None))
            peaks.append(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
        print(peaks[1] - peaks[0])
    """)
    assert outcome.printed < 12_000 and outcome.loader.batches == 3_000_000
