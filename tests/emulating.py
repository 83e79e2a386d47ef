"""Run `unstall emulate` on a small workload, and stand in for MPI with threads."""

import json
import pickle
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from in_process import call_cli
from support import UNSTALL, write

from unstall.emulate.ranks import Ranks

MPIRUN = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
SMALL = """
    model: {name: small}
    framework: pytorch
    workflow: {generate_data: true, train: true}
    dataset: {data_folder: data, format: npz, num_files_train: 32, num_files_eval: 8, record_length_bytes: 4096}
    reader: {data_loader: builtin, batch_size: 2, read_threads: 1}
    train: {epochs: 2, computation_time: 0.002}
"""


def small_arguments(folder, *words, **keys):
    """Write the small workload, and return the arguments that run it into `out`.

    A key such as `reader__batch_size=4` becomes an override.
    """
    write(folder / "small.yaml", SMALL)
    overrides = [f"++workload.{key.replace('__', '.')}={value}" for key, value in keys.items()]
    return ["workload=small.yaml", "hydra.run.dir=out", *overrides, *map(str, words)]


def command(folder, *words, ranks=1, **keys):
    launcher = [MPIRUN, "-np", str(ranks)] if ranks > 1 else []
    return [*launcher, *UNSTALL, "emulate", *small_arguments(folder, *words, **keys)]


def emulate(folder, *words, status=0, env=None, **keys):
    """Run the small workload in a new process, or under mpirun with `ranks=N`."""
    done = subprocess.run(command(folder, *words, **keys), cwd=folder, capture_output=True, text=True, env=env)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def call_emulate(folder, *arguments, status=0):
    """Run `unstall emulate` with these arguments inside the test's process."""
    done = call_cli("emulate", *arguments, cwd=folder)
    assert done.returncode == status, done.stderr
    return done


def emulate_in_process(folder, *words, status=0, **keys):
    return call_emulate(folder, *small_arguments(folder, *words, **keys), status=status)


def result(folder, name="summary.json"):
    return json.loads((folder / "out" / name).read_text())


def items_read(folder):
    """Return, for each epoch, the samples in each rank's trace in the order in which they were read."""
    samples = {}
    for path in sorted((folder / "out").glob("*.pfw")):
        events = [json.loads(line) for line in path.read_text().splitlines() if line.startswith("{")]
        for event in sorted((event for event in events if event["name"] == "item"), key=lambda event: event["ts"]):
            samples.setdefault(event["args"]["epoch"], {}).setdefault(path.name, []).append(event["args"]["image_idx"])
    return {epoch: list(by_rank.values()) for epoch, by_rank in samples.items()}


def run_on_threads(count, function, hosts=None):
    """Call the function with the Ranks of each of `count` threads, and return their finished futures."""
    inboxes = [[queue.SimpleQueue() for _ in range(count)] for _ in range(count)]
    hosts = hosts or ["host"] * count

    class ThreadRanks(Ranks):
        def __init__(self, rank):
            self.rank, self.size, self.hosts = rank, count, hosts
            self.local_ranks = [other for other in range(count) if hosts[other] == hosts[rank]]
            self._communicator = None

        def all_gather(self, value):
            message = pickle.dumps(value)
            assert len(message) < 2000, "what the ranks exchange must not grow with the steps or the files"
            for inbox in inboxes:
                inbox[self.rank].put(message)
            return [pickle.loads(sender.get(timeout=60)) for sender in inboxes[self.rank]]

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(function, ThreadRanks(rank)) for rank in range(count)]
