"""Tasks and restarts of one job join one run, another job goes beside it, and none is kept from starting."""

import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from pytest import approx
from support import UNSTALL, cli, write
from synthetic import MS, Synthetic

import unstall
from unstall.analysis.system.resources import describe_hosts
from unstall.capture.launcher import claim, jobs, manifest
from unstall.live.follower import Follower
from unstall.runfile import layout, reader
from unstall.runfile.writer import StreamWriter

TRAINS = "import unstall\nlist(unstall.watch(range(10)))\nprint('trained')"
GB = 10**9


def slurm(job=1, task=0, restart=None, **more):
    counts = {"SLURM_RESTART_COUNT": restart} if restart else {}
    return {"SLURM_JOB_ID": job, "SLURM_PROCID": task, **counts, **more}


def start(variables, folder="run", *, force=False, command="train", host="node", succeeds=True):
    """Record as a new process of that job would, and return the folder."""
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
        mock.patch.object(claim, "_used_here", set()),
        mock.patch.object(jobs, "host_name", lambda: host),
        claim.claimed(folder and Path(folder), manifest.describe(command.split()), force=force, shared=True) as held,
    ):
        StreamWriter(str(held.folder), "consumer").flush()
        held.succeeded = succeeds
    return os.path.relpath(held.folder)


def streams():
    """How many each folder has."""
    found = sorted(str(path.parent) for path in Path().rglob("*.events"))
    return {folder: len(list(same)) for folder, same in itertools.groupby(found)}


@pytest.fixture(autouse=True)
def unattended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "isatty", lambda _: False)


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": 2}
ONE_JOB = {
    "slurm tasks": [slurm(task=0), slurm(task=1)],
    "slurm requeue": [slurm(), slurm(restart=1)],
    "pbs rerun": [{"PBS_JOBID": "5[2].server"}] * 2,
    "lsf requeue": [{"LSB_JOBID": 5, "LSB_JOBINDEX": 0}] * 2,
    "sge restart": [{"JOB_ID": 5, "SGE_TASK_ID": "undefined"}] * 2,
    "named": [{"UNSTALL_JOB": "../mine"}] * 2,
    "torchrun tasks": [{**TORCHRUN, "RANK": rank} for rank in (0, 1)],
    "torchrun restart": [{**TORCHRUN, "RANK": 0, "TORCHELASTIC_RESTART_COUNT": count} for count in (0, 1)],
    "open mpi": [{"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": rank} for rank in (0, 1)],
    "mpich": [{"PMI_SIZE": 2, "PMI_RANK": rank} for rank in (0, 1)],
}


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("name", ONE_JOB)
def test_one_job_is_one_run(name, force, capsys):
    assert [start(variables, force=force) for variables in ONE_JOB[name]] == ["run", "run"]
    assert (streams(), capsys.readouterr().err) == ({"run": 2}, "")


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "beside"),
    [
        (*(slurm(n, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=n) for n in (1, 2)), "run-7_2"),
        ({"PBS_JOBID": "7[1].server"}, {"PBS_JOBID": "7[2].server"}, "run-7_2"),
        (*({"LSB_JOBID": 7, "LSB_JOBINDEX": n} for n in (1, 2)), "run-7_2"),
        (*({"JOB_ID": 7, "SGE_TASK_ID": n} for n in (1, 2)), "run-7_2"),
    ],
)
def test_the_elements_of_an_array_never_replace_each_other(first, second, beside, force):
    assert [start(first, force=force), start(second, force=force)] == ["run", beside]
    assert streams() == {"run": 1, beside: 1}


def test_another_job_goes_beside_with_one_line_and_stays_there(capsys):
    start(slurm(1))
    assert start(slurm(2)) == "run-2"
    assert capsys.readouterr().err == "unstall: run already holds a run, so this job records into run-2.\n"
    start(slurm(2, task=1))
    start(slurm(2, restart=1), force=True, host="other", command="train --resume last.pt")
    assert streams() == {"run": 1, "run-2": 3}
    assert start(slurm(3), force=True) == "run" and streams() == {"run": 1, "run-2": 3}


def test_steps_with_other_commands_are_other_runs_also_after_a_restart():
    for restart in (0, 1):
        assert start(slurm(restart=restart, SLURM_STEP_ID=0), command="prepare") == "run"
        assert [start(slurm(1, task, restart, SLURM_STEP_ID=1)) for task in (1, 0)] == ["run-1"] * 2
    assert streams() == {"run": 2, "run-1": 4}


def test_a_second_go_within_an_allocation(monkeypatch):
    assert [start(slurm()), start(slurm())] == ["run", "run"]
    assert start(slurm(), force=True) == "run" and streams() == {"run": 1}
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert start(slurm()) == "run-1"


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "folder"),
    [
        ("python train.py", "python train.py --resume last.pt", "run"),
        ("python old/train.py --resume 1.pt", "python3 new/train.py --resume 2.pt", "run"),
        ("torchrun --nnodes 4 train.py", "torchrun --nnodes 2 train.py", "run"),
        ("python train.py --key image", "python train.py --key image", "run"),
        ("python train.py", "python eval.py", "run-1"),
        ("python -m app.train", "python -m app.eval", "run-1"),
        ("python -m torch.distributed.run train.py", "python -m torch.distributed.run eval.py", "run-1"),
        ("bash train.sh", "bash eval.sh", "run-1"),
    ],
)
def test_a_requeue_joins_the_run_of_the_same_program(first, second, folder, force):
    start(slurm(), command=first)
    assert [start(slurm(1, task, 1), command=second, force=force) for task in (0, 1)] == [folder] * 2
    assert sum(streams().values()) == 3


def test_a_requeue_joins_a_run_that_has_lost_its_manifest():
    os.remove(Path(start(slurm()), layout.MANIFEST))
    assert (start(slurm(restart=1), force=True), streams()) == ("run", {"run": 2})


@pytest.mark.parametrize("job", [slurm(), {"PBS_JOBID": 1}])
def test_commands_that_differ_in_a_masked_value_are_two_runs(job):
    assert [start(job, command=f"train --key {key}") for key in ("image", "text")] == ["run", "run-1"]
    assert start({**job, "SLURM_RESTART_COUNT": 1}, command="train --key image") == "run-1-2"


def test_a_masked_value_leaves_no_trace_and_keeps_no_restart_apart():
    for key in ("image", "text"):
        for succeeds in (False, True):
            assert start({"PBS_JOBID": 1}, key, command=f"train --key {key}", succeeds=succeeds) == key
    first, second = ({path.name for path in Path(key).glob(".unstall-job-*")} for key in ("image", "text"))
    assert first and first == second


def test_one_command_on_other_gpus_is_another_training_unless_it_is_another_rank():
    with mock.patch.object(claim.liveness, "recorder_of", lambda _: "process 1"):
        assert [start(slurm(CUDA_VISIBLE_DEVICES=gpu)) for gpu in (0, 1)] == ["run", "run-1"]
        assert start(slurm(task=1, CUDA_VISIBLE_DEVICES=2), "ranks") == start(slurm(), "ranks") == "ranks"
        assert start(slurm(restart=1, CUDA_VISIBLE_DEVICES=5), "ranks") == "ranks"


def test_a_second_launch_is_another_job_though_it_has_the_same_name():
    tasks = ONE_JOB["mpich"]
    assert [start(task) for task in tasks * 2] == ["run", "run", "run-job", "run-job"]
    assert [start(task, force=True) for task in tasks] == ["run", "run"]
    assert streams() == {"run": 2, "run-job": 2}


def test_pods():
    pod = {"KUBERNETES_SERVICE_HOST": "unused"}
    assert start(pod, host="train_x7k2p", succeeds=False) == start(pod, host="train_b9qzt", force=True) == "run"
    assert start(pod, host="train_mm4dw") == "run-train"  # the first had finished
    assert [start({**pod, "JOB_COMPLETION_INDEX": n}, host=f"tune_{n}") for n in (0, 1)] == ["run-tune"] * 2
    assert [start({**pod, "RANK": n}, host=f"ddp_{role}_0") for n, role in enumerate(["master", "worker"])] == [
        "run-ddp"
    ] * 2
    assert set(streams().values()) == {1, 2} and len(streams()) == 4


def test_without_a_folder_a_job_has_one_under_its_number():
    folders = [start(variables, None) for variables in (slurm(), slurm(task=1), slurm(restart=1), slurm(restart=1))]
    assert folders == ["unstall-runs/job-1"] * 3 + ["unstall-runs/job-1-2"]


def test_two_recordings_of_one_process_are_two_runs(monkeypatch):
    monkeypatch.setenv("PBS_JOBID", "4.server")
    for count in (3, 5):
        with unstall.record("run") as recording:
            list(unstall.watch(range(count)))
        assert recording.report().loaders[0].batches == count


def race(barrier, variables):
    barrier.wait()
    start(variables, force=True)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_tasks_that_race_to_replace_a_run_delete_none_of_their_own():
    context = multiprocessing.get_context("fork")
    for job in range(1, 6):
        barrier = context.Barrier(8)
        tasks = [context.Process(target=race, args=(barrier, slurm(job, task))) for task in range(8)]
        for step in (context.Process.start, context.Process.join):
            list(map(step, tasks))
        assert ([task.exitcode for task in tasks], streams()) == ([0] * 8, {"run": 8})


def environment(variables):
    return {name: str(value) for name, value in variables.items()}


def test_a_requeued_job_of_three_tasks(tmp_path):
    write(tmp_path / "train.py", TRAINS)
    for restart in (0, 1):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*UNSTALL, "run", "-o", "run", "--force", "train.py"]
        tasks = [
            subprocess.Popen(command, env={**os.environ, **environment(slurm(1, task, restart))}, **options)
            for task in range(3)
        ]
        printed, said = zip(*(task.communicate() for task in tasks), strict=True)
        assert printed == ("trained\n",) * 3 and any("Recorded." in text for text in said)
    report = unstall.load("run")
    assert [(loader.rank, loader.batches) for loader in report.loaders] == [(0, 20), (1, 20), (2, 20)]
    assert report.complete and any("started 2 times" in note for note in report.notes)


@pytest.mark.parametrize(
    ("folder", "used"),
    [("train.py", "train.py-1"), ("/proc/nowhere", "unstall-runs/job-1"), ("train.py/run", "unstall-runs/job-1")],
)
def test_an_odd_folder_does_not_keep_a_job_from_training(tmp_path, folder, used):
    write(tmp_path / "train.py", TRAINS)
    done = cli("run", "-o", folder, "train.py", env=environment(slurm()))
    assert (done.returncode, done.stdout, unstall.load(used).loaders[0].batches) == (0, "trained\n", 10)
    assert done.stderr.splitlines()[0].endswith(f", so this job records into {used}.")


def test_a_job_trains_even_if_nothing_can_be_written(tmp_path):
    write(tmp_path / "train.py", "import unstall\nwith unstall.record('inner'):\n    print('trained')\nexit(3)")
    command = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *UNSTALL, "run", "-o", "run", "train.py"]
    done = subprocess.run(command, env={**os.environ, **environment(slurm())}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "trained\n")
    assert done.stderr.count("The program runs without being recorded.") == 2


def test_a_port_that_another_task_has_does_not_keep_a_job_from_training(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ("--prometheus", f"127.0.0.1:{taken.getsockname()[1]}")
        done = cli("run", *options, "--", sys.executable, "-c", TRAINS, env=environment(slurm()))
    assert (done.returncode, done.stdout) == (0, "trained\n") and "without the live options" in done.stderr


@pytest.mark.parametrize("way", ["run", "record"])
def test_a_restart_with_other_arguments_is_named(tmp_path, way):
    recorded = "import unstall\nwith unstall.record('run'):\n    list(unstall.watch(range(10)))"
    write(tmp_path / "train.py", TRAINS if way == "run" else recorded)
    command = [*UNSTALL, "run", "-o", "run"] if way == "run" else [sys.executable]
    for restart, workers in enumerate("08"):
        variables = {**os.environ, **environment(slurm(restart=restart))}
        arguments = ["train.py", "--password", "swordfish", "--workers", workers]
        subprocess.run([*command, *arguments], env=variables, check=True, stdin=subprocess.DEVNULL)
    for notes in (unstall.load("run").notes, unstall.compare("run").notes):
        assert any("command changed" in note and "--workers 0`" in note and "--workers 8`" in note for note in notes)
    assert not any(b"swordfish" in path.read_bytes() for path in Path("run").iterdir())


def plant_task(folder, rank, began, seconds, *, host="a", status=0, cores=(0, 1), memory=GB, first=10):
    """A task that keeps one core busy, and that has the same process id and clock readings after a restart."""

    def placed(writer, delay):
        writer._events[0]["process"].update(host=host, pid=7 + rank, started=delay, unix_offset=began * 1000 * MS)
        return writer

    run, system = Synthetic(folder, cores=2), placed(StreamWriter(str(folder), "system"), 0)
    placed(run.writer, 1)
    run.epoch(run.source(rank=rank), [first] + [10] * (10 * seconds - 1), 90)
    system.event("setup", cores=cores)
    system.event("card", index=0, name="GPU", uuid=f"GPU-{rank}")
    for second in range(seconds + 1):
        now = second * 1000 * MS
        system.add(layout.USAGE, now, memory, memory, now, 100 * second, 0, 1)
        system.add(layout.MACHINE, now, now, -1, -1, -1, -1)
    if status is not None:
        system.event("end", time=now, status=status, error="SIGTERM" if status else None)
        run.close()
    run.writer.flush()
    system.flush()


@pytest.mark.parametrize("host", ["a", "b"])
@pytest.mark.parametrize("status", [-15, None])
def test_the_time_between_restarts_is_in_no_figure(tmp_path, host, status):
    plant_task(tmp_path, 0, 0, 10, status=status)
    plant_task(tmp_path, 0, 5000, 30, host=host)
    report = unstall.load(tmp_path)
    (loader,) = report.loaders
    assert (report.complete, report.exit_status, report.seconds, report.cpu.cores_used) == (True, 0, 40, 1)
    assert (loader.batches, loader.seconds, loader.wait_fraction) == (400, approx(40), approx(0.1))
    assert (report.memory.peak_bytes, report.io.read_bytes) == (GB, 4000)


def test_the_warm_up_after_a_restart_is_no_steady_wait(tmp_path):
    for began in (0, 5000):
        plant_task(tmp_path, 0, began, 10, first=9000)
    (loader,) = unstall.load(tmp_path).loaders
    assert (loader.steady.batches, loader.steady.wait_fraction) == (196, approx(0.1))
    assert loader.wait_seconds == approx(19.98)


def test_a_restarted_job_is_followed_to_the_end_of_its_last_attempt(tmp_path):
    plant_task(tmp_path, 0, 0, 10, status=None)
    follower = Follower(tmp_path, 1)
    assert follower.read().is_running
    plant_task(tmp_path, 0, 5000, 10, host="b")
    status = follower.read()
    assert (status.is_running, status.loaders[0].totals.batches) == (False, 200)
    with claim.claimed(tmp_path / "next", manifest.describe(["train"]), force=False) as held:
        plant_task(held.folder, 0, 0, 10)
        assert Follower(held.folder, 1).read().is_running


def test_the_tasks_of_a_host_are_added_up(tmp_path):
    for rank in range(4):
        plant_task(tmp_path, rank, 0, 10, cores=(2 * rank, 2 * rank + 1))
    report, host = unstall.load(tmp_path), describe_hosts(reader.read_run(tmp_path))["a"]
    assert (report.seconds, report.memory.peak_bytes, report.memory.average_bytes) == (10, 4 * GB, 4 * GB)
    assert (report.cpu.cores_used, report.cpu.cores_available, [gpu.index for gpu in report.gpus]) == (
        4,
        8,
        [0, 1, 2, 3],
    )
    assert (host.cores, host.ranks, host.other_load) == (8, 4, 0)


def test_a_host_whose_clock_is_wrong_is_no_restart(tmp_path):
    plant_task(tmp_path, 0, 0, 10, status=-15)
    plant_task(tmp_path, 1, 5000, 10, host="b")
    report = unstall.load(tmp_path)
    assert (report.seconds, report.complete) == (10, False)
