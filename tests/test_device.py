"""The real capture and analysis, on a simulated CUDA device and a stand-in for NVML."""

import json
import os
import sys
import threading
import time
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch
from noise import despite_noise
from simulated_cuda import TOTAL_BYTES, Device, uuid_of
from support import TESTS, profile
from synthetic import MS, TRAINS, Synthetic

import unstall
from unstall.api.rendering import render_text
from unstall.capture.device import events
from unstall.capture.launcher.resources.gpus import GpuMeter, select_visible_uuids
from unstall.runfile import layout
from unstall.runfile.codes import CallKind, DeviceMetric

NVML = TESTS / "programs" / "nvml"
MIG = f"MIG-{uuid_of(5)}"
GB = 10**9


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(events, "_idle", defaultdict(list))
    monkeypatch.setattr(events, "_pending", defaultdict(deque))
    monkeypatch.syspath_prepend(NVML)
    monkeypatch.delitem(sys.modules, "pynvml", raising=False)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    with Device(monkeypatch) as device:
        yield device
    sys.modules.pop("pynvml", None)
    assert device.offences == []


class Slow(torch.utils.data.Dataset):
    def __init__(self, batches, seconds):
        self.batches, self.seconds = batches, seconds

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.zeros(4)


def batches(count, seconds=0.005, make=lambda: [0]):
    for _ in range(count):
        time.sleep(seconds)
        yield make()


def train(gpu, loader, kernel=0.001, step=lambda batch: None):
    """As with a blocking copy, each step first waits for the one before."""
    for batch in loader:
        gpu.finish()
        step(batch)
        gpu.launch(kernel)


@despite_noise
def test_a_wait_that_the_device_works_through_costs_nothing(gpu, recorded):
    report = recorded(lambda: train(gpu, torch.utils.data.DataLoader(Slow(20, 0.025)), kernel=0.05))
    loader = report.loaders[0]
    assert loader.steady.wait_fraction > 0.4
    assert loader.device.lost_seconds <= gpu.idle_seconds + 0.005
    assert (report.verdict, loader.verdict, report.findings) == ("compute-bound", "compute-bound", ())
    assert report.wait_fraction == pytest.approx(loader.device.lost_fraction)
    assert max(one.speedup for one in loader.what_if) <= report.max_speedup * 1.001
    screen = render_text(report, width=120)
    assert "It had queued work for the rest of the host's wait." in screen
    assert "Look first" not in screen
    assert gpu.events <= 8


@despite_noise
def test_an_idle_device_loses_the_wait_less_its_queued_work(gpu, recorded):
    def loop():
        for number, _ in enumerate(torch.utils.data.DataLoader(Slow(18, 0.04))):
            gpu.launch(0.015)
            if number == 1:
                gpu.idle_seconds = 0  # the warm-up is over

    report = recorded(loop)
    loader = report.loaders[0]
    assert (report.verdict, loader.device.name) == ("input-bound", "Simulated")
    assert report.reason.startswith("The GPU waits for data")
    assert loader.device.lost_seconds == pytest.approx(gpu.idle_seconds, rel=0.2)
    assert loader.device.lost_seconds < loader.steady.wait_seconds - 0.1
    assert "too-few-workers" in [finding.code for finding in report.findings]
    # However fast the loader, the kernels take their time.
    assert max(one.speedup for one in loader.what_if) < 1.2 * loader.seconds / (18 * 0.015)


@despite_noise
def test_copies_are_timed_and_pinned_memory_is_told_apart(gpu, recorded):
    images, labels = gpu.pin(torch.zeros(3000, dtype=torch.uint8)), torch.zeros(1000, dtype=torch.uint8)
    gpu.copy_seconds = 0.01

    def step(batch):
        batch[0].to(torch.float32)
        batch[0].to("cuda", non_blocking=True).to(torch.float16)
        batch[1].cuda()

    report = recorded(lambda: train(gpu, unstall.watch(batches(12, make=lambda: (images, labels))), step=step))
    device = report.loaders[0].device
    assert device.copy_seconds == pytest.approx(0.02, rel=0.2)
    assert (device.copy_bytes, device.pinned_fraction, device.pinned_bytes) == (4000, 0.75, 3000)
    assert "for 4 kB a batch, 75% from pinned memory." in render_text(report)
    assert sys.getprofile() is None


@despite_noise
def test_a_copy_inside_next_is_timed_and_is_lost_to_the_step(gpu, recorded):
    gpu.copy_seconds = 0.02
    loader = batches(12, 0, lambda: torch.zeros(250).to("cuda"))
    report = recorded(lambda: train(gpu, unstall.watch(loader), kernel=0.01))
    found = report.loaders[0]
    assert "Look first at the copies and kernels that the loader gives the GPU" in render_text(report)
    assert found.device.copy_seconds == pytest.approx(0.02, rel=0.2)
    assert found.device.copy_bytes == 1000
    assert found.device.lost_seconds == pytest.approx(0.02 * found.steady.batches, rel=0.25)


def test_only_the_gpu_in_use_is_touched_and_reported(gpu, recorded, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    gpu.index, gpu.number = 1, 2
    report = recorded(lambda: train(gpu, unstall.watch(batches(40, 0.01))))
    (shown,) = json.loads(unstall.render(report, "json"))["gpus"]
    assert (shown["index"], shown["peak_bytes"], shown["total_bytes"]) == (1, 3 * GB, 16 * GB)
    assert shown["utilisation"] == pytest.approx(0.8)
    assert report.loaders[0].device.copy_seconds is None


def test_another_gpu_is_not_passed_off_as_the_one_in_use(gpu, recorded, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    gpu.number = 2
    report = recorded(lambda: train(gpu, unstall.watch(batches(3))))
    assert report.gpus == ()
    assert any("CUDA_VISIBLE_DEVICES" in note for note in report.notes)


def test_cuda_is_left_alone_until_the_program_uses_it(gpu, recorded):
    def unsupported(index):
        raise RuntimeError("this allocator keeps no counts")

    def loop():
        gpu.started, gpu.allocated = False, 0
        list(unstall.watch(batches(3)))
        gpu.started = True
        list(unstall.watch(batches(3)))
        torch.cuda.memory_stats_as_nested_dict = unsupported
        list(unstall.watch(batches(3)))

    report = recorded(loop)
    assert [(loader.batches, loader.device) for loader in report.loaders] == [(3, None)] * 3
    assert gpu.events == 0


def test_no_event_is_used_in_a_capture_a_background_thread_or_a_forked_child(gpu, recorded, monkeypatch):
    monkeypatch.setenv("NVML_FAULT", "no package")

    def loop():
        iterator = iter(unstall.watch(list(torch.zeros(30, 2))))
        for _ in range(4):
            next(iterator)
        with gpu.graph():
            next(iterator).cuda()
        next(iterator)
        if not (child := os.fork()):
            next(iterator).cuda()
            os._exit(len(gpu.offences))
        assert os.waitpid(child, 0)[1] == 0
        thread = threading.Thread(target=list, args=(iterator,))
        thread.start()
        thread.join()

    report = recorded(loop)
    assert report.loaders[0].batches == 30
    assert gpu.events > 0
    assert any("pip install 'unstall[gpu]'" in note for note in report.notes)


def test_a_device_far_behind_takes_a_bounded_number_of_events(gpu):
    spans, written = events.Spans(torch.cuda, 0), []
    gpu.launch(60)
    for _ in range(2000):
        spans.end(spans.begin(), written.append)
    assert written == []
    assert 0 < gpu.events < 600


def test_a_cuda_failure_warns_once_and_the_program_trains_on(gpu, recorded, capfd):
    seen = []

    def step(batch):
        seen.append(batch)
        gpu.broken = len(seen) >= 5

    report = recorded(lambda: train(gpu, unstall.watch(range(20)), kernel=0.005, step=step))
    assert seen == list(range(20))
    assert capfd.readouterr().err.count("unstall: warning") == 1
    assert any("unspecified launch failure" in note for note in report.notes)
    assert sys.getprofile() is None


def planted(folder, waits, losses, step, rank=0, epochs=1):
    """`losses` has the device's milliseconds for each of an epoch's batches; None for one without events."""
    run = Synthetic(folder)
    source = run.source(rank=rank)
    for epoch in range(100, 100 + epochs):
        run.call(source, epoch, CallKind.OPENED, 0)
        for wait, lost in zip(waits, losses, strict=True):
            if lost is not None:
                run.writer.add(layout.DEVICE, run.now + 1, source, DeviceMetric.LOST, round(lost * MS), 0)
            run.call(source, epoch, CallKind.BATCH, wait, step, 4, TRAINS)
        run.call(source, epoch, CallKind.EXHAUSTED, 0)
    return run.close()


def test_batches_without_events_are_taken_to_be_like_the_others_of_their_kind(tmp_path):
    folder = planted(tmp_path, [100] + [2] * 20, [100] + [0.5, None] * 10, step=1, epochs=2)
    assert unstall.load(folder).loaders[0].device.lost_seconds == pytest.approx(0.1 + 39 * 0.0005)


def test_too_few_events_leave_the_verdict_to_the_host(tmp_path):
    report = unstall.load(planted(tmp_path, [20] * 20, [0] * 4 + [None] * 16, step=10))
    assert (report.verdict, report.loaders[0].device.lost_seconds) == ("input-bound", None)


@pytest.mark.parametrize(("lost", "codes"), [(0, []), (400, ["epoch-boundary-stall"])])
def test_a_stall_is_a_finding_only_as_far_as_the_device_feels_it(tmp_path, lost, codes):
    report = unstall.load(planted(tmp_path, [600] + [1] * 9, [lost] + [0] * 9, step=100, epochs=6))
    assert [finding.code for finding in report.findings] == codes
    assert all(finding.speedup <= report.max_speedup * 1.001 for finding in report.findings)


@pytest.mark.parametrize(("lost", "verdict"), [(0, "compute-bound"), (20, "input-bound")])
def test_a_rank_holds_the_others_up_only_if_its_device_waits(tmp_path, lost, verdict):
    planted(tmp_path, [0.1] * 20, [0] * 20, step=29.9)
    report = unstall.load(planted(tmp_path, [20] * 20, [lost] * 20, step=10, rank=1))
    assert [report.verdict] + [loader.verdict for loader in report.loaders] == [verdict] * 3
    assert report.loaders[0].steady.peer_wait_seconds == pytest.approx(18 * lost / 1000, abs=0.003)
    assert "GPU waits  for other ranks" in render_text(report)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, "abc"),
        ("", ""),
        ("2, 0", "ca"),
        ("0,2,-1,1", "ac"),
        ("1,7,0", "b"),
        ("1gpu,2", "bc"),
        ("1,1", ""),
        ("GPU-c,GPU-a", "ca"),
        ("GPU-", ""),
        ("NoDevFiles", ""),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(setting, expected):
    assert select_visible_uuids(setting, [f"GPU-{letter}1" for letter in "abc"]) == [
        f"GPU-{letter}1" for letter in expected
    ]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, [(0.8, 3), (0.2, 1)]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1ab"}, [(0.5, 2)]),
        ({"CUDA_VISIBLE_DEVICES": f"{MIG},MIG-none"}, [(None, 6)]),
        ({"CUDA_VISIBLE_DEVICES": "0", "NVML_FAULT": "first forbidden"}, [(0.5, 2)]),
        ({"CUDA_VISIBLE_DEVICES": "1", "NVML_FAULT": "unlike"}, [(0.2, 1), (0.5, 2), (0.8, 3)]),
        ({"CUDA_VISIBLE_DEVICES": "1", "NVML_FAULT": "unlike", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [(0.5, 2)]),
        ({"NVML_FAULT": "no driver"}, []),
        ({"NVML_FAULT": "no package"}, []),
        ({"NVML_FAULT": "mismatch"}, []),
    ],
)
def test_nvml_is_read_for_the_visible_gpus(gpu, tmp_path, monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    run = Synthetic(tmp_path)
    run.writer = type(run.writer)(str(tmp_path), "system")
    gpus = GpuMeter(run.writer)
    for second in range(1, 4):
        gpus.add(second * 1000 * MS)
    report = unstall.load(run.close())
    assert [(one.utilisation, one.peak_bytes // GB) for one in report.gpus] == expected
    assert sum("NVML failed" in note for note in report.notes) == ("mismatch" in environment.values())


def test_a_failure_of_nvml_is_told_once_and_the_program_keeps_its_status(tmp_path):
    program = "import time; time.sleep(0.3); print('trained'); raise SystemExit(7)"
    environment = {"PYTHONPATH": str(NVML), "NVML_FAULT": "bug", "CUDA_VISIBLE_DEVICES": "0"}
    outcome = profile(tmp_path / "run", "--", sys.executable, "-c", program, status=7, env=environment)
    assert outcome.stdout == "trained\n"
    assert outcome.stderr.count("NVML failed") == 1


def test_gpu_memory_reads_torchs_allocator(gpu):
    first, second = unstall.gpu_memory()
    assert (first.framework, first.index, first.name, first.limit_bytes) == ("torch", 0, "Simulated", TOTAL_BYTES)
    assert (first.used_bytes, first.peak_bytes, first.reserved_bytes) == (1_000_000, 2_000_000, 3_000_000)
    assert (second.index, second.used_bytes) == (1, 0)
    gpu.started = False
    assert unstall.gpu_memory() == ()


@pytest.mark.parametrize("started", [True, False])
def test_gpu_memory_reads_jax_only_once_it_has_started(monkeypatch, started):
    counters = {"bytes_in_use": 5, "peak_bytes_in_use": 7, "bytes_reserved": 0, "pool_bytes": 8, "bytes_limit": 9}
    devices = [
        SimpleNamespace(local_hardware_id=index, device_kind="Simulated", memory_stats=lambda found=found: found)
        for index, found in enumerate([counters, None])
    ]
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(local_devices=lambda backend: devices))
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(backends_are_initialized=lambda: started))
    found = [one for one in unstall.gpu_memory() if one.framework == "jax"]
    figures = [(one.index, one.used_bytes, one.peak_bytes, one.reserved_bytes, one.limit_bytes) for one in found]
    assert figures == ([(0, 5, 7, 8, 9), (1, None, None, None, None)] if started else [])


def test_gpu_memory_imports_no_framework(monkeypatch):
    for name in ("torch", "torch.cuda", "jax"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert unstall.gpu_memory() == ()
    assert not {"torch", "torch.cuda", "jax"} & sys.modules.keys()
