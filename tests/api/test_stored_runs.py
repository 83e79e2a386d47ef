"""Runs that a release stored still open, whole."""

import json

import pytest
from pytest import approx
from support import TESTS, cli

import unstall

STORED = TESTS / "fixtures"


def test_a_run_on_a_gpu_has_its_graph_and_device_times():
    """The GPU was simulated: 16 items of 1,000 bytes that took 20 ms each, and kernels of 5 ms."""
    report = unstall.load(STORED / "gpu-1")
    (loader,), (gpu,) = report.loaders, report.gpus
    assert [(node.name, node.elements, node.bytes) for node in loader.graph] == [
        (name, 16, 16_000) for name in ("Files", "default_collate", "DataLoader")
    ]
    assert loader.graph[0].min_seconds == approx(0.02, rel=0.1)
    assert (loader.device.copy_bytes, loader.device.lost_fraction) == (1000, approx(0.75, abs=0.1))
    assert (report.complete, gpu.peak_bytes, gpu.total_bytes) == (True, 10**9, 16 * 10**9)


def test_an_emulation_has_its_result_and_file_calls():
    """Two epochs over 16 and 4 files of 4,096 bytes of data, in steps of 2 samples and 10 ms."""
    report = unstall.load(STORED / "emulation-1")
    assert report.complete and 180 < report.emulation.samples_per_second < 200
    assert [(loader.samples, loader.io.operations["read"]) for loader in report.loaders] == [(32, 32), (8, 8)]
    assert report.loaders[0].io.read_bytes == 32 * report.io.calls.request_bytes.p50 > 32 * 4096
    assert report.loaders[0].io.stages[0].name == "read_whole_files"


@pytest.mark.parametrize("name", ["format-1", "gpu-1", "emulation-1"])
def test_a_stored_run_goes_into_every_format(tmp_path, name):
    done = cli("report", STORED / name, "--json", "--html", "a.html", "--trace", "a.json", "--csv", "a", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    verdict = json.loads(done.stdout)["verdict"]
    assert verdict in (tmp_path / "a.html").read_text().lower()
    assert json.loads((tmp_path / "a.json").read_text())["traceEvents"]
