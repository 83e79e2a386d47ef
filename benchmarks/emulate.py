"""Compare `unstall emulate` with DLIO and with bare loops, on the same workloads and data."""

import argparse
import importlib.util
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import yaml
from common import UNSTALL, print_table, progress

OURS = [*UNSTALL, "emulate"]
SMALL_FILES = 1024  # DLIO takes longer for each sample the more files there are
BASE = {
    "model": {"name": "benchmark"},
    "framework": "pytorch",
    "workflow": {"generate_data": False, "train": True},
    "dataset": {"data_folder": "data", "format": "npz", "num_files_train": SMALL_FILES, "record_length_bytes": 4096},
    "reader": {"data_loader": "pytorch", "batch_size": 16, "read_threads": 1},
    "train": {"epochs": 1, "computation_time": 0},
}
TF = {"framework": "tensorflow", "reader__data_loader": "tensorflow", "dataset__format": "tfrecord"}
GENERATE = {"workflow__generate_data": True, "workflow__train": False}
BUILTIN = {"reader__data_loader": "builtin"}


def run(tool: list[str], **keys: object) -> Path:
    """Run the tool on the base workload in the working folder, and return the folder of its results."""
    Path("workload").mkdir(exist_ok=True)
    Path("workload/benchmark.yaml").write_text(yaml.safe_dump(BASE))
    out = Path(tempfile.mkdtemp(dir="."))
    overrides = [f"++workload.{key.replace('__', '.')}={value}" for key, value in keys.items()]
    words = [*tool, "workload=benchmark", f"hydra.run.dir={out}", *overrides, f"--config-dir={Path.cwd()}"]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return out


def metric(out: Path, name: str) -> float:
    return json.loads((out / "summary.json").read_text())["metric"][name]


def rate(out: Path) -> float:
    return metric(out, "train_throughput_mean_samples_per_second")


def steps(out: Path) -> list[float]:
    epochs = json.loads((out / "0_output.json").read_text())
    return [seconds for key in epochs if key.isdecimal() for seconds in epochs[key]["compute"]["block1"]]


def fresh(**keys: object) -> None:
    shutil.rmtree("data", ignore_errors=True)
    run(OURS, **{**keys, **GENERATE})


def agreement(dlio: list[str]) -> None:
    common = {"dataset__num_files_train": 256, "dataset__record_length_bytes": 250_000, "reader__batch_size": 4}
    cases = {
        "npz, fed": {"train__computation_time": 0.1, "reader__read_threads": 2},
        "npz, starved": {"train__computation_time": 0.04, "reader__preprocess_time": 0.025},
        "jpeg, no workers": {"train__computation_time": 0.1, "dataset__format": "jpeg", "reader__read_threads": 0},
        "hdf5, 2 ranks": {"train__computation_time": 0.2, "dataset__format": "hdf5"},
        "tfrecord, tf.data": {"train__computation_time": 0.1, **TF},
    }
    if importlib.util.find_spec("tensorflow") is None:
        del cases["tfrecord, tf.data"]
    rows = []
    for name, keys in cases.items():
        fresh(**{**common, **keys})
        mpi = [[str(Path(tool[0]).with_name("mpirun")), "-np", "2"] if "ranks" in name else [] for tool in (OURS, dlio)]
        outs = [run([*prefix, *tool], **{**common, **keys}) for prefix, tool in zip(mpi, (OURS, dlio), strict=True)]
        busy = [f"{metric(out, 'train_au_mean_percentage'):.1f}%" for out in outs]
        rows.append([name, " and ".join(str(len(steps(out))) for out in outs), *busy])
    print_table(["workload", "steps", "unstall's utilisation", "DLIO's"], rows)


def bare_loop() -> float:
    paths = sorted(map(str, Path("data/train").iterdir()))
    began = time.perf_counter()
    for _ in range(20):
        for path in paths:
            with open(path, "rb") as file:
                file.read()
    return 20 * len(paths) / (time.perf_counter() - began)


def harness(dlio: list[str]) -> None:
    fresh()
    rows = []
    for batch in (1, 4, 16):
        turns = [
            (
                bare_loop(),
                rate(run(OURS, reader__batch_size=batch, train__epochs=20, **BUILTIN)),
                rate(run(OURS, reader__batch_size=batch, train__epochs=20, reader__read_threads=0, **BUILTIN)),
                rate(run(OURS, reader__batch_size=batch)),
            )
            for _ in range(3)
        ]
        bare, builtin, inline, torch = map(statistics.median, zip(*turns, strict=True))
        theirs = rate(run(dlio, reader__batch_size=batch))
        shares = (f"{value:,.0f} ({value / bare:.0%})" for value in (builtin, inline))
        rows.append([str(batch), f"{bare:,.0f}", *shares, f"{torch:,.0f} ({torch / theirs:.1f}x)", f"{theirs:,.0f}"])
    print_table(["batch", "bare loop", "built-in", "built-in, no worker", "through torch", "DLIO"], rows)


def timing(dlio: list[str]) -> None:
    short = {"train__computation_time": 0.0005, "reader__batch_size": 1}
    fresh(**short)
    tools = {"built-in": (OURS, BUILTIN), "through torch": (OURS, {}), "DLIO": (dlio, {})}
    rows = []
    for name, (tool, keys) in tools.items():
        taken = steps(run(tool, **short, **keys))
        errors = (f"{middle(taken) / 0.0005 - 1:+.1%}" for middle in (statistics.fmean, statistics.median))
        rows.append([name, *errors])
    fresh(dataset__num_files_train=16)
    for row, (tool, keys) in zip(rows, tools.values(), strict=True):
        turns = [start_up(tool, dataset__num_files_train=16, **keys) for _ in range(3)]
        row += [f"{statistics.median(taken):.2f} s" for taken in zip(*turns, strict=True)]
    print_table(["loader", "mean of 0.5 ms steps", "median", "until the first step", "a whole run of one step"], rows)


def start_up(tool: list[str], **keys: object) -> tuple[float, float]:
    began = time.time()
    first = json.loads((run(tool, **keys) / "0_per_epoch_stats.json").read_text())["1"]["block1"]["end"]
    return datetime.fromisoformat(first).timestamp() - began, time.time() - began


def seconds(tool: list[str], **keys: object) -> float:
    began = time.perf_counter()
    run(tool, **keys)
    return time.perf_counter() - began


def generation(dlio: list[str]) -> None:
    """Compare how fast data is generated, less each tool's time for one small file. A JPEG counts as its pixels."""
    idle = []
    for tool in (OURS, dlio):
        shutil.rmtree("data", ignore_errors=True)
        idle.append(seconds(tool, dataset__num_files_train=1, **GENERATE))
    rows = []
    for format, files, size in (
        ("npz", 100, 2e7),
        ("npz", 20_000, 65_536),
        ("hdf5", 100, 2e7),
        ("tfrecord", 700, 2.8e6),
        ("jpeg", 10_000, 114_660),
    ):
        keys = {**(TF if format == "tfrecord" else {}), **GENERATE, "dataset__format": format}
        speeds = []
        for tool, start_up in zip((OURS, dlio), idle, strict=True):
            shutil.rmtree("data")
            os.sync()
            taken = seconds(tool, dataset__num_files_train=files, dataset__record_length_bytes=int(size), **keys)
            speeds.append(files * size / (taken - start_up) / 1e6)
        shutil.rmtree("data")
        os.sync()
        Path("data").mkdir()
        content, began = os.urandom(int(size)), time.perf_counter()
        for number in range(files):
            Path(f"data/{number}").write_bytes(content)
        plain = files * size / (time.perf_counter() - began) / 1e6
        ours, theirs = speeds
        others = (f"{theirs:,.0f} ({ours / theirs:.1f}x)", f"{plain:,.0f} ({ours / plain:.0%})")
        rows.append([f"{files:,} {format} of {size / 1e6:g} MB", f"{ours:,.0f}", *others])
    print_table(["files", "unstall, MB/s", "DLIO", "writing one buffer again and again"], rows)


def scale(_: list[str]) -> None:
    rows = []
    for files in (10_000, 100_000, 1_000_000):
        keys = {"dataset__num_files_train": files, "dataset__record_length_bytes": 64, "dataset__format": "npy"}
        fresh(**keys)
        began = time.perf_counter()
        out = run(OURS, reader__sample_shuffle="seed", reader__read_threads=2, **keys, **BUILTIN)
        taken = time.perf_counter() - began
        report = json.loads(subprocess.run([*UNSTALL, "report", out, "--json"], capture_output=True).stdout)
        rows.append([f"{files:,}", f"{report['memory']['peak_bytes'] / 1e6:.0f} MB", f"{taken:.1f} s"])
    print_table(["files", "peak memory, with 2 readers", "a shuffled epoch"], rows)


def checkpoints(dlio: list[str]) -> None:
    size, rows = 1 << 30, []
    keys = {"workflow__train": False, "workflow__checkpoint": True, "model__model_size_bytes": size}
    keys |= {"checkpoint__num_checkpoints_write": 3, "checkpoint__num_checkpoints_read": 3}
    for name, tool, fsync in (("unstall", OURS, False), ("DLIO", dlio, False), ("unstall, with fsync", OURS, True)):
        shutil.rmtree("checkpoints", ignore_errors=True)
        os.sync()
        out = run(tool, checkpoint__fsync=fsync, checkpoint__time_between_checkpoints=1, **keys)
        seconds = (metric(out, f"{kind}_checkpoint_duration_mean_seconds") for kind in ("save", "load"))
        rows.append([name, *(f"{size / taken / 1e6:,.0f}" for taken in seconds)])
    piece, began = bytearray(os.urandom(1 << 20)), time.perf_counter()
    for number in range(3):
        with open(f"plain{number}", "wb", buffering=0) as file:
            file.writelines([piece] * 1024)
            os.fsync(file.fileno())
    written = time.perf_counter()
    for number in range(3):
        with open(f"plain{number}", "rb", buffering=0) as file:
            while file.readinto(piece):
                pass
    spans = (written - began, time.perf_counter() - written)
    rows.append(["a plain loop, with fsync", *(f"{3 * size / taken / 1e6:,.0f}" for taken in spans)])
    print_table(["1 GiB", "saved, MB/s", "loaded from the page cache"], rows)


SCALED_DOWN = {
    "workflow": {"generate_data": True, "profiling": False},
    "dataset": {"num_files_train": 8, "num_samples_per_file": 2, "record_length_bytes": 4096},
    "reader": {"batch_size": 2, "read_threads": 1},
    "train": {"epochs": 1, "computation_time": 0.001},
    "evaluation": {"eval_time": 0.001},
    "model": {"num_layers": 2, "parallelism": {"tensor": 1, "pipeline": 1}, "model_size_bytes": 4096},
    "checkpoint": {"time_between_checkpoints": 0, "checkpoint_after_epoch": 1},
}
TINY_MODEL = "{vocab_size:64,hidden_size:32,ffn_hidden_size:64,num_attention_heads:4,num_kv_heads:2}"


def workloads(folder: Path) -> None:
    """Resolve and run each workload file. One that names an object store gets a server of our own on loopback."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").disabled = True
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url, rows = f"http://127.0.0.1:{server.get_host_and_port()[1]}", []
    client = boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="id", aws_secret_access_key="key")
    for path in sorted(folder.glob("*.yaml")):
        resolved = subprocess.run([*OURS, f"workload={path}", "--dry-run"], capture_output=True, check=True).stdout
        words = [f"++workload.{section}={json.dumps(keys)}".replace('"', "") for section, keys in SCALED_DOWN.items()]
        words += [f"++workload.model.transformer={TINY_MODEL}", "++workload.dataset.record_length_bytes_stdev=0"]
        if (storage := yaml.safe_load(resolved)["storage"])["storage_type"] == "s3":
            client.create_bucket(Bucket=storage["storage_root"])
            words += [f"++workload.storage.storage_options.endpoint_url={url}"]
        place = tempfile.mkdtemp(dir=".")
        done = subprocess.run([*OURS, f"workload={path}", *words], cwd=place, capture_output=True, text=True)
        rows.append([path.stem, done.stderr.splitlines()[-1][:150] if done.returncode else "ran"])
    server.stop()
    print_table(["workload", "scaled down"], rows)


REAL = """
import io, sys, time, numpy, torch
from PIL import Image, ImageFilter
kind, workers = sys.argv[1], int(sys.argv[2])
class Pictures:
    def __len__(self):
        return 512
    def __getitem__(self, index):
        image = Image.open(io.BytesIO(open(f"jpegs/{index}.jpg", "rb").read()))
        if kind == "latency":
            time.sleep(0.06 if index % 37 == 0 else 0.008)
        elif kind != "light":
            image = image.filter(ImageFilter.GaussianBlur(3))
        return torch.from_numpy(numpy.array(image.resize((96, 96)))).float(), index
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 24, 5), torch.nn.ReLU(), torch.nn.Conv2d(24, 8, 3))
loader = torch.utils.data.DataLoader(Pictures(), 16, True, num_workers=workers, persistent_workers=workers > 0)
for epoch in range(3):
    for images, _ in loader:
        model(images.permute(0, 3, 1, 2)).sum().backward() if kind == "network" else time.sleep(0.03)
"""


def imitation(_: list[str]) -> None:
    import numpy
    from PIL import Image

    Path("jpegs").mkdir()
    for number in range(512):
        Image.fromarray(numpy.random.randint(0, 255, (256, 256, 3), "u1")).save(f"jpegs/{number}.jpg")
    Path("real.py").write_text(REAL)
    rows = []
    for kind, workers in (("blur", 0), ("blur", 2), ("latency", 3), ("light", 2), ("network", 0), ("network", 2)):
        name, quiet = f"{kind}{workers}", {"capture_output": True, "check": True}
        subprocess.run([*UNSTALL, "run", "-o", name, "real.py", kind, str(workers)], **quiet)
        subprocess.run([*OURS, "--from", name, "-o", f"{name}.yaml"], **quiet)
        shutil.rmtree("data", ignore_errors=True)
        commands = ([*UNSTALL, "report", name], [*OURS, f"workload={name}.yaml"])
        reports = [json.loads(subprocess.run([*words, "--json"], **quiet).stdout) for words in commands]
        real, emulated = (report["loaders"][0]["samples_per_second"] for report in reports)
        rows.append([f"{kind}, {workers} workers", f"{real:.0f}", f"{emulated:.0f}", f"{emulated / real - 1:+.0%}"])
    print_table(["pipeline", "real samples/s", "emulated", "error"], rows)


def planted(_: list[str]) -> None:
    """Compare the utilisation and the rate with those that follow from planted step and preprocessing times."""
    keys = {**BUILTIN, "dataset__num_files_train": 256, "reader__batch_size": 4, "train__computation_time": 0.02}
    fresh(**keys)
    rows = []
    for workers, preprocess_seconds in ((0, 0.005), (1, 0.002), (1, 0.01), (2, 0.02)):
        batch_seconds = 4 * preprocess_seconds
        period = max(0.02, batch_seconds / workers) if workers else 0.02 + batch_seconds
        out = run(OURS, **keys, reader__read_threads=workers, reader__preprocess_time=preprocess_seconds)
        figures = (2 / period, metric(out, "train_au_mean_percentage"), 4 / period, rate(out))
        rows.append([f"{workers} workers, {preprocess_seconds:g} s a sample", *(f"{value:.1f}" for value in figures)])
    print_table(["case", "planted utilisation (%)", "measured", "planted samples/s", "measured"], rows)


PARTS_WITH_DLIO = (agreement, harness, timing, generation, checkpoints)
PARTS = {part.__name__: part for part in (*PARTS_WITH_DLIO, scale, imitation, planted)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--dlio", default=shutil.which("dlio_benchmark"), help="DLIO's own dlio_benchmark")
    parser.add_argument("--workloads", type=Path, help="Only resolve and run the workload files in this folder.")
    arguments = parser.parse_args()
    if arguments.workloads is not None:
        given = arguments.workloads.resolve()
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            sys.exit(workloads(given))
    if arguments.dlio is None and any(PARTS[part] in PARTS_WITH_DLIO for part in arguments.parts):
        sys.exit("Install DLIO in an environment of its own, and give --dlio its dlio_benchmark.")
    peer = [os.path.abspath(arguments.dlio)] if arguments.dlio else []
    for part in arguments.parts:
        progress(part)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            PARTS[part](peer)
