"""Readings of planted runs, and the alerts that follow from them."""

import json
import time
import tracemalloc
from dataclasses import replace

import pytest
from support import write
from synthetic import MS, TRAINS, Synthetic

import unstall
from unstall.cli.live import LiveOptions, monitor_process
from unstall.live.alerts import AlertTracker, parse_thresholds
from unstall.live.follower import Follower
from unstall.live.pages import status_document
from unstall.live.status import Alert, HostStatus, LoaderStatus, Rates, Status, Totals
from unstall.report.renderers import terminal
from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN, CallFlag, CallKind, TimeKind
from unstall.runfile.stream_reader import StreamReader
from unstall.runfile.writer import StreamWriter

GB = 10**9


class Growing(Synthetic):
    """One long epoch, to which batches are added."""

    def __init__(self, folder, rank=0, **machine):
        super().__init__(folder, **machine)
        self.id = self.source(rank=rank)
        self.call(self.id, 1, CallKind.OPENED, 0)

    def add(self, count, wait, step, samples=4):
        for _ in range(count):
            self.call(self.id, 1, CallKind.BATCH, wait, step, samples, TRAINS)
        self.writer.flush()


def test_rates_cover_the_window_and_totals_the_whole_run(tmp_path):
    run, follower = Growing(tmp_path), Follower(tmp_path, 10)
    run.add(300, wait=10, step=90)
    early = follower.read().loaders[0]
    run.add(60, wait=150, step=50)
    late = follower.read().loaders[0]
    assert (early.rates.samples_per_second, early.rates.wait_fraction) == pytest.approx((40, 0.1))
    assert (late.rates.samples_per_second, late.rates.wait_fraction) == pytest.approx((20, 0.75))
    assert late.totals == Totals(360, 1440, pytest.approx(12))
    assert (late.name, late.role) == ("Images", "train")


def test_batches_that_come_very_quickly_are_all_counted(tmp_path):
    run, follower = Growing(tmp_path), Follower(tmp_path, 1)
    for _ in range(4):
        run.add(20_000, wait=0.01, step=0.04)
        loader = follower.read().loaders[0]
    assert loader.totals == Totals(80_000, 320_000, pytest.approx(0.8))
    assert (loader.rates.batches_per_second, loader.rates.wait_fraction) == pytest.approx((20_000, 0.2), rel=0.001)


def test_samples_that_were_not_counted_are_not_zero(tmp_path):
    Growing(tmp_path).add(30, wait=10, step=90, samples=UNKNOWN)
    loader = Follower(tmp_path, 1).read().loaders[0]
    assert (loader.totals.samples, loader.rates.samples_per_second) == (None, None)
    assert loader.rates.batches_per_second == pytest.approx(10)


def test_stages_are_those_of_the_last_windows(tmp_path):
    run, follower = Growing(tmp_path), Follower(tmp_path, 1)
    seen = []
    for function in ("decode", "blur"):
        for _ in range(10):
            run.add(10, wait=50, step=50)
            run.spend(run.id, function, cpu=500)
        run.writer.flush()
        seen.append([(stage.name, stage.share) for stage in follower.read().loaders[0].stages])
    assert seen == [[("decode", 1)], [("blur", 1)]]
    assert follower.read(in_detail=False).loaders[0].stages[0].name == "blur"


def test_a_checkpoint_and_a_long_validation_are_no_drop(tmp_path):
    run, follower, alerts = Growing(tmp_path), Follower(tmp_path, 2), AlertTracker(parse_thresholds({}))
    held_out, changes = run.source("Held"), []

    def read():
        run.writer.flush()
        status = follower.read()
        changes.extend(alerts.update(status, 0))
        return status

    for second in range(40):
        run.add(10, wait=5, step=95)
        run.now += 20_000 * MS * (second == 10)
        for _ in range(20 * (second == 20)):
            run.epoch(held_out, [90] * 10, step=10, flags=CallFlag.PROBED | CallFlag.NO_GRAD)
            during = read()
        read()
    assert [(one.name, one.role, one.is_idle) for one in during.loaders] == [
        ("Images", "train", True),
        ("Held", "eval", False),
    ]
    assert changes == []


def test_ranks_on_two_hosts_are_one_job(tmp_path):
    for rank in (0, 1):
        Growing(tmp_path / f"host{rank}", rank).add(50, wait=10 + 40 * rank, step=90 - 40 * rank)
    loaders = Follower(tmp_path, 1).read().main
    assert [(one.rank, one.rates.wait_fraction) for one in loaders] == [
        (0, pytest.approx(0.1)),
        (1, pytest.approx(0.5)),
    ]


def test_no_byte_is_read_twice_and_memory_stays_flat(tmp_path, monkeypatch):
    run, follower, read, spans = Growing(tmp_path), Follower(tmp_path, 1), StreamReader.read, []

    def counted(file, *arguments):
        start, piece = file.offset, read(file, *arguments)
        spans[:] = [sum(spans) + file.offset - start]
        return piece

    monkeypatch.setattr(StreamReader, "read", counted)
    held = []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(40):
            run.add(200, wait=1, step=4)
            follower.read()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert spans == [next(tmp_path.glob("*.events")).stat().st_size]
    assert held[1] - held[0] < 0.3 * 40 * 200 * layout.CALLS.row.size


def test_half_a_block_is_read_once_it_is_whole(tmp_path):
    run, follower = Growing(tmp_path), Follower(tmp_path, 1)
    run.add(20, wait=1, step=9)
    run.add(20, wait=1, step=9)
    path = next(tmp_path.glob("*.events"))
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert follower.read().loaders[0].totals.batches == 20
    path.write_bytes(whole)
    assert follower.read().loaders[0].totals.batches == 40


def test_the_stuck_worker_is_named_and_not_the_trainer_that_waits_for_it(tmp_path):
    run = Growing(tmp_path)
    run.add(20, wait=1, step=9)
    run.weigh(run.id, TimeKind.STUCK, 0, run.stack("main", "get"))
    run.writer.flush()
    trainer = run.writer
    run.writer = StreamWriter(str(tmp_path), "worker", consumer=trainer.name, source=run.id, worker=3)
    run.weigh(run.id, TimeKind.STUCK, 0, run.stack("Set.__getitem__", "download"))
    run.writer.flush()
    follower = Follower(tmp_path, 1)
    [stuck] = follower.read().stuck
    assert (stuck.process, stuck.frames) == ("worker 3", ("Set.__getitem__ (train.py:7)", "download (train.py:7)"))
    run.now += MS
    run.weigh(run.id, TimeKind.TOTAL_WALL, 5)
    run.writer.flush()
    run.writer = trainer
    run.add(1, wait=1, step=9)
    assert follower.read().stuck == ()


@pytest.mark.parametrize(
    ("memory", "left"),
    [
        (lambda second: 4 * GB + second * GB // 100, 300),
        (lambda second: 4 * GB + second * GB // 100 + second % 20 * GB // 50, 300),
        (lambda second: 4 * GB + second % 60 * GB // 60 * (second < 290), None),
        (lambda second: 4 * GB + min(second, 100) * GB // 50, None),
        (lambda second: 4 * GB + (second > 200) * 3 * GB, None),
    ],
    ids=["a leak", "a leak with teeth", "teeth", "a cache that has filled", "one allocation"],
)
def test_time_left_is_given_only_for_memory_that_keeps_rising(tmp_path, memory, left):
    Growing(tmp_path, memory_limit_bytes=10 * GB).add(3000, wait=10, step=90)
    system = StreamWriter(str(tmp_path), "system")
    for second in range(301):
        system.add(layout.USAGE, second * 1000 * MS, memory(second), 0, second * 1500 * MS, 0, 0, 1)
    system.flush()
    [host] = Follower(tmp_path, 10).read().hosts
    assert host.seconds_left == (left and pytest.approx(left, rel=0.1))
    assert (host.cores_used, host.limit_bytes) == (pytest.approx(1.5), 10 * GB)


def status(rate=100, wait=0.05, lost=None, quiet=0, left=None, memory=GB):
    rates = Rates(samples_per_second=rate, batches_per_second=rate, wait_fraction=wait, lost_fraction=lost)
    loader = LoaderStatus(key="a", name="a", role="train", rank=0, totals=Totals(), rates=rates, usual=rates)
    host = HostStatus(
        name="h", cores_used=1, memory_bytes=memory, limit_bytes=10 * GB, growth=1, seconds_left=left, gpus=()
    )
    return Status(is_running=True, seconds=1, quiet_seconds=quiet, loaders=(loader,), hosts=(host,), stuck=())


def changes(statuses, **given):
    alerts = AlertTracker(parse_thresholds(given))
    return [(one.name, one.state) for reading in statuses for one in alerts.update(reading, 0)]


@pytest.mark.parametrize(
    ("name", "given", "bad", "nearly_mended"),
    [
        ("throughput-drop", {}, {"rate": 65}, {"rate": 72}),
        ("throughput-below", {"throughput_below": 90}, {"rate": 85}, {"rate": 91}),
        ("wait-rise", {}, {"wait": 0.25}, {"wait": 0.18}),
        ("wait-rise", {}, {"lost": 0.25}, {"lost": 0.18}),
        ("wait-above", {"wait_above": 0.1}, {"wait": 0.12}, {"wait": 0.095}),
        ("memory-left", {}, {"left": 600}, {"left": 2000}),
        ("memory-above", {}, {"memory": 9.5 * GB}, {"memory": 8.9 * GB}),
        ("no-batch", {}, {"quiet": 61}, {"quiet": 600}),
    ],
)
def test_an_alert_fires_once_and_clears_once(name, given, bad, nearly_mended):
    spell = [status(**bad)] * 3 + [status(**nearly_mended)] * 3
    readings = [status()] * 6 + spell * 3 + [status()] * 6 + spell
    assert changes(readings, **given) == [(name, "fired"), (name, "cleared"), (name, "fired")]
    assert changes(readings, **{name: None}) == []


def test_one_odd_reading_and_a_wait_that_the_gpu_hides_raise_nothing():
    odd = [status(rate=10, wait=0.9), status(), status(rate=1000), status()]
    assert changes([status()] * 6 + odd[:2] * 3 + [status()] * 5 + odd[2:] + [status()] * 5) == []
    assert changes([status(lost=0.01)] * 6 + [status(wait=0.6, lost=0.02)] * 6) == []


def test_a_slow_decline_is_noticed():
    assert changes([status(rate=100 - step / 10) for step in range(400)]) == [("throughput-drop", "fired")]


def test_nothing_fires_once_the_run_has_ended():
    assert changes([replace(status(quiet=100, memory=10 * GB), is_running=False)] * 3) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"alerts": {"no-bach": 5}}, "Did you mean no-batch"),
        ({"alerts": {"no-batch": 0.1}}, "4 s or more"),
        ({"alerts": {"wait-above": 30}}, "nothing can reach"),
        ({"alerts": {"memory-left": "soon"}}, "Give a number"),
        ({"alerts": {"throughput-below": float("nan")}}, "Give a number"),
        ({"window": 0}, "1 to 600"),
    ],
)
def test_wrong_thresholds_are_refused(tmp_path, arguments, said):
    with pytest.raises(unstall.UnstallError, match=said):
        unstall.follow(Synthetic(tmp_path).close(), print, **arguments)


def test_follow_calls_back_until_the_run_ends_even_if_the_callback_fails(tmp_path, capsys):
    run, got = Growing(tmp_path), []
    run.now = time.monotonic_ns() - 5000 * MS
    run.add(50, wait=50, step=50)

    def on_alert(alert):
        got.append((alert.name, alert.state, alert.value))
        run.add(200, wait=1, step=9) if len(got) == 1 else run.close()
        raise ValueError("no pager")

    unstall.follow(tmp_path, on_alert, alerts={"wait-above": 0.3}, window=1)
    assert [one[:2] for one in got] == [("wait-above", "fired"), ("wait-above", "cleared")]
    assert got[0][2] == pytest.approx(0.5)
    assert capsys.readouterr().err.count("the callback on_alert failed: ValueError('no pager')") == 1


def test_a_loader_s_name_stays_text_in_a_table_s_heading(tmp_path):
    run = Synthetic(tmp_path)
    source = run.source("[/x][red]\x1b[2J")
    run.epoch(source, [50] * 20, step=50, flags=TRAINS)
    run.spend(source, "decode", cpu=1000)
    page = status_document(Follower(run.close(), 10).read(), [], rows=5)
    assert "stage of [/x][red]?[2J" in terminal.render(page, width=100, colour=False)


def test_a_callback_that_exits_is_reported_and_the_file_still_has_its_alert(tmp_path, monkeypatch, capfd):
    alert = Alert(name="no-batch", state="fired", time=0, message="Stuck.", value=5, threshold=4)
    monkeypatch.setattr(AlertTracker, "update", lambda *_: [alert])
    callback = write(tmp_path / "stop.py", "def stop(alert):\n    raise SystemExit(5)")
    given = LiveOptions(None, None, (), tmp_path / "alerts.jsonl", f"{callback}:stop", None, None, None)
    with monitor_process(given, shows=False) as follow:
        follow(Growing(tmp_path / "run").close())
    assert json.loads((tmp_path / "alerts.jsonl").read_text())["name"] == "no-batch"
    assert "the program goes on. The function of --on-alert called exit." in capfd.readouterr().err
