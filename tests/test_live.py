"""`unstall top` and `unstall run --live`, on programs that really run."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import urllib.request

import psutil
import pyte
import pytest
from noise import despite_noise
from prometheus_client.parser import text_string_to_metric_families
from support import TESTS, UNSTALL, cli, wait_until, write
from synthetic import Synthetic
from tensorboardX.proto.event_pb2 import Event

import unstall

PROGRAM = TESTS / "programs" / "steered.py"


@contextlib.contextmanager
def training(folder, *options, arguments=(), **streams):
    """Yields the process of `unstall run`, and lets the program finish afterwards."""
    command = [*UNSTALL, "run", "-o", "run", *options, PROGRAM, *arguments]
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        process = subprocess.Popen(command, cwd=folder, **(streams or {"stdout": out, "stderr": err}))
    try:
        yield process
    finally:
        (folder / "hang").unlink(missing_ok=True)
        (folder / "stop").touch()
        process.wait()


def alerts_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return [sample for family in families for sample in family.samples]


def finished(folder):
    run = Synthetic(folder)
    source = run.source("[bold]\x1b[2J Images")
    run.epoch(source, [25] * 100, step=75)
    run.spend(source, "decode", cpu=2500)
    return run.close()


def test_a_stuck_worker_is_reported_with_its_stack_to_every_outlet(tmp_path):
    write(tmp_path / "pager.py", "def page(alert):\n    print('paged', alert.name, alert.state)")
    log, path = tmp_path / "err", tmp_path / "logs" / "alerts.jsonl"
    quiet = ["--alert=throughput-drop=off", "--alert", "wait-rise=off", "--alert", "memory-left=off"]
    options = ["--every", "1", "--alert", "no-batch=5s", "--alert-file", path, "--on-alert", "pager.py:page", *quiet]
    with training(tmp_path, *options, arguments=["workers"]) as process:
        wait_until(lambda: re.search(r"% +decode +steered.py:16", log.read_text()) and "% busy" in log.read_text())
        (tmp_path / "hang").touch()
        wait_until(lambda: alerts_in(path))
        (tmp_path / "hang").unlink()
        wait_until(lambda: len(alerts_in(path)) == 2)
    fired, cleared = alerts_in(path)
    assert (fired["name"], fired["state"], cleared["state"]) == ("no-batch", "fired", "cleared")
    assert fired["value"] >= fired["threshold"] == 5
    assert {one["process"][:6] for one in fired["stuck"]} == {"worker"}
    assert all(any(frame.startswith("download (steered.py:1") for frame in one["frames"]) for one in fired["stuck"])
    for said in ("    download (steered.py:12)", "cleared no-batch", "paged no-batch fired", "paged no-batch cleared"):
        assert log.read_text().count(said) == 1
    assert "\x1b" not in log.read_text()
    assert re.fullmatch(r"(step \d+\n)+trained\n", (tmp_path / "out").read_text())
    assert process.returncode == 7


@despite_noise
def test_top_serves_metrics_on_loopback_and_alerts_on_a_slowdown(tmp_path):
    name, path = 'odd "name"\\ {x}', tmp_path / "alerts.jsonl"
    with training(tmp_path, arguments=[name]):
        wait_until((tmp_path / "run" / "unstall-attached").exists)
        options = ["--window", "1", "--prometheus", "0", "--alert-file", path, "--tensorboard", "board"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        top = subprocess.Popen([*UNSTALL, "top", "run", *options], cwd=tmp_path, **pipes)
        url, counts = top.stderr.readline().split()[-1], set()
        listening = [one.laddr.ip for one in psutil.Process(top.pid).net_connections() if one.status == "LISTEN"]

        def has_settled():
            counts.update(one.value for one in scrape(url) if one.name == "unstall_batches_total")
            return len(counts) > 8

        wait_until(has_settled)
        (tmp_path / "slow").touch()
        wait_until(lambda: {"throughput-drop", "wait-rise"} <= {one["name"] for one in alerts_in(path)})
        wait_until(lambda: sum(one.value for one in scrape(url) if one.name == "unstall_alert_active") >= 2)
        samples = {one.name: one for one in scrape(url)}
    shown, _ = top.communicate()
    assert listening == ["127.0.0.1"]
    assert samples["unstall_samples_total"].labels == {"loader": name, "rank": "0"}
    assert samples["unstall_samples_total"].value == 2 * samples["unstall_batches_total"].value
    assert 0.3 < samples["unstall_wait_ratio"].value < 0.8
    assert samples["unstall_memory_bytes"].value > 1e6
    assert "unstall_device_wait_ratio" not in samples
    assert (top.returncode, "ended after" in shown) == (0, True)
    batches = [value for tag, value in scalars(tmp_path / "board") if tag.startswith("unstall_batches_total/")]
    assert len(batches) > 2 and batches == sorted(batches)
    assert batches[-1] == unstall.load(tmp_path / "run").loaders[0].batches


def scalars(folder):
    [data] = [path.read_bytes() for path in folder.iterdir()]
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        yield from ((value.tag, value.simple_value) for value in event.summary.value)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_monitor_never_touches_training(tmp_path, number):
    out = tmp_path / "out"
    with training(tmp_path, "--live") as process:
        wait_until(out.read_text)
        own = psutil.Process(process.pid)
        [monitor] = [child for child in own.children() if child.cmdline() == own.cmdline()]
        monitor.send_signal(number)
        steps = out.read_text().count("step")
        wait_until(lambda: out.read_text().count("step") > steps + 3)
    assert (process.returncode, out.read_text().split()[-1]) == (7, "trained")
    assert unstall.load(tmp_path / "run").exit_status == 7
    assert not monitor.is_running()


def test_the_panel_stays_below_the_programs_output_and_then_goes(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    screen = pyte.HistoryScreen(80, 24, history=10_000)
    stream = pyte.ByteStream(screen)

    def shows(pattern):
        while select.select([ours], [], [], 0.02)[0]:
            stream.feed(os.read(ours, 1 << 16))
        return re.search(pattern, "\n".join(screen.display), re.DOTALL)

    environment = {**os.environ, "TERM": "xterm", "COLUMNS": ""}
    with training(tmp_path, "--live", stdout=theirs, stderr=theirs, env=environment) as process:
        wait_until(lambda: shows(r"step \d{3} +\n *\n─{80}\nunstall +running.*Pictures +train.*decode +steered.py:16"))
        (tmp_path / "stop").touch()
        wait_until(lambda: not shows("$^") and process.poll() is not None)
    shows("")
    lines = ["".join(row[at].data for at in range(80)) for row in screen.history.top] + screen.display
    printed = [line.strip() for line in lines if line.strip()]
    end = printed.index("trained")
    assert printed[:end] == [f"step {5 * at}" for at in range(end)]
    assert printed[end + 1].startswith("Recorded.")
    assert screen.margins in (None, (0, 23))


def test_top_of_a_finished_run_shows_its_last_state_as_text(tmp_path):
    done = cli("top", finished(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"\[bold\]\?\[2J Images +train +100 +40 +25%", done.stdout)
    assert re.search(r"100% +decode +train.py:7", done.stdout)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--alert", "no-bach=5"], "Did you mean no-batch?"),
        (["--alert", "wait-above=30"], "with a percent sign"),
        (["--alert", "no-batch"], "KEY=VALUE"),
        (["--every", "10ms"], "too often"),
        (["--memory-limit", "64"], "Give its unit"),
        (["--prometheus", "99999"], "is no port"),
        (["--alert-file", "train.py"], "not a JSON Lines file"),
        (["--tensorboard", "train.py"], "Cannot write to train.py"),
        (["--on-alert", "train.py:page"], "ZeroDivisionError"),
    ],
)
def test_wrong_options_are_refused_before_the_program_starts(tmp_path, options, said):
    script = write(tmp_path / "train.py", "1 / 0")
    done = cli("run", *options, "train.py", cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.returncode in (1, 2) and said in done.stderr and "Traceback" not in done.stderr
    assert (list(tmp_path.iterdir()), script.read_text()) == ([script], "1 / 0")


def test_a_port_in_use_and_a_missing_extra_are_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("top", finished(tmp_path), "--prometheus", taken.getsockname()[1])
    assert done.returncode == 1 and "Address already in use. Choose another." in done.stderr
    without = "import sys; sys.modules['tensorboardX'] = None; from unstall.cli import main; main()"
    command = [sys.executable, "-c", without, "top", tmp_path, "--tensorboard", tmp_path / "board"]
    assert "pip install 'unstall[tensorboard]'" in subprocess.run(command, capture_output=True, text=True).stderr


def test_top_of_no_run_makes_no_file(tmp_path):
    done = cli("top", "nowhere", "--alert-file", "alerts.jsonl", cwd=tmp_path)
    assert done.returncode == 1 and "nowhere does not exist" in done.stderr
    assert list(tmp_path.iterdir()) == []
