"""Tasks and restarts of one job join one run, another job goes beside it, and none is kept from starting."""

import multiprocessing
import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from launching import quiet_run_command, run_quietly
from support import UNSTALL, write

import unstall
from unstall.capture.launcher import claim, jobs, liveness, manifest
from unstall.capture.launcher.claim import claim_folder
from unstall.capture.launcher.manifest import build_manifest
from unstall.runfile import layout, reader
from unstall.runfile.writer import StreamWriter

TRAINS = "import unstall\nlist(unstall.watch(range(10)))\nprint('trained')"


def slurm(job=1, task=0, restart=None, **more):
    counts = {"SLURM_RESTART_COUNT": restart} if restart else {}
    return {"SLURM_JOB_ID": job, "SLURM_PROCID": task, **counts, **more}


def start(variables, folder="run", *, force=False, command="train", host="node", succeeds=True):
    """Record as a new process of that job would, and return the folder."""
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
        mock.patch.object(claim, "_folders_used_by_this_process", set()),
        mock.patch.object(manifest, "_read_git_commit", lambda: None),
        mock.patch.object(jobs, "host_name", lambda: host),
        claim_folder(folder and Path(folder), build_manifest(command.split()), force=force, shared=True) as claimed,
    ):
        StreamWriter(str(claimed.folder), "consumer").flush()
        claimed.succeeded = succeeds
    return os.path.relpath(claimed.folder)


def count_streams():
    """Return the number of streams in each folder."""
    return Counter(str(path.parent) for path in Path().rglob("*.events"))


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
    assert (count_streams(), capsys.readouterr().err) == ({"run": 2}, "")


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
    assert count_streams() == {"run": 1, beside: 1}


def test_another_job_goes_beside_with_one_line_and_stays_there(capsys):
    start(slurm(1))
    assert start(slurm(2)) == "run-2"
    assert capsys.readouterr().err == "unstall: run already holds a run, so this job records into run-2.\n"
    start(slurm(2, task=1))
    start(slurm(2, restart=1), force=True, host="other", command="train --resume last.pt")
    assert count_streams() == {"run": 1, "run-2": 3}
    assert start(slurm(3), force=True) == "run" and count_streams() == {"run": 1, "run-2": 3}


def test_steps_with_other_commands_are_other_runs_also_after_a_restart():
    for restart in (0, 1):
        assert start(slurm(restart=restart, SLURM_STEP_ID=0), command="prepare") == "run"
        assert [start(slurm(1, task, restart, SLURM_STEP_ID=1)) for task in (1, 0)] == ["run-1"] * 2
    assert count_streams() == {"run": 2, "run-1": 4}


def test_a_second_go_within_an_allocation(monkeypatch):
    assert [start(slurm()), start(slurm())] == ["run", "run"]
    assert start(slurm(), force=True) == "run" and count_streams() == {"run": 1}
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
    assert sum(count_streams().values()) == 3


def test_a_requeue_joins_a_run_that_has_lost_its_manifest():
    os.remove(Path(start(slurm()), layout.MANIFEST))
    assert (start(slurm(restart=1), force=True), count_streams()) == ("run", {"run": 2})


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
    with mock.patch.object(liveness, "find_active_recorder", lambda _: "process 1"):
        assert [start(slurm(CUDA_VISIBLE_DEVICES=gpu)) for gpu in (0, 1)] == ["run", "run-1"]
        assert start(slurm(task=1, CUDA_VISIBLE_DEVICES=2), "ranks") == start(slurm(), "ranks") == "ranks"
        assert start(slurm(restart=1, CUDA_VISIBLE_DEVICES=5), "ranks") == "ranks"


def test_a_second_launch_is_another_job_though_it_has_the_same_name():
    tasks = ONE_JOB["mpich"]
    assert [start(task) for task in tasks * 2] == ["run", "run", "run-job", "run-job"]
    assert [start(task, force=True) for task in tasks] == ["run", "run"]
    assert count_streams() == {"run": 2, "run-job": 2}


def test_pods():
    pod = {"KUBERNETES_SERVICE_HOST": "unused"}
    assert start(pod, host="train_x7k2p", succeeds=False) == start(pod, host="train_b9qzt", force=True) == "run"
    assert start(pod, host="train_mm4dw") == "run-train"  # the first had finished
    assert [start({**pod, "JOB_COMPLETION_INDEX": n}, host=f"tune_{n}") for n in (0, 1)] == ["run-tune"] * 2
    assert [start({**pod, "RANK": n}, host=f"ddp_{role}_0") for n, role in enumerate(["master", "worker"])] == [
        "run-ddp"
    ] * 2
    assert set(count_streams().values()) == {1, 2} and len(count_streams()) == 4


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
    for job in range(1, 4):
        barrier = context.Barrier(8)
        tasks = [context.Process(target=race, args=(barrier, slurm(job, task))) for task in range(8)]
        for step in (context.Process.start, context.Process.join):
            list(map(step, tasks))
        assert ([task.exitcode for task in tasks], count_streams()) == ([0] * 8, {"run": 8})


def environment(variables):
    return {name: str(value) for name, value in variables.items()}


def test_a_job_trains_even_if_nothing_can_be_written(tmp_path):
    write(tmp_path / "train.py", "import unstall\nwith unstall.record('inner'):\n    print('trained')\nexit(3)")
    command = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *UNSTALL, "run", "-o", "run", "train.py"]
    done = subprocess.run(command, env={**os.environ, **environment(slurm())}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "trained\n")
    assert done.stderr.count("The program runs without being recorded.") == 2


@pytest.mark.parametrize(
    ("folder", "used"),
    [("train.py", "train.py-1"), ("/proc/nowhere", "unstall-runs/job-1"), ("train.py/run", "unstall-runs/job-1")],
)
def test_a_folder_that_cannot_take_a_run_does_not_stop_a_job(tmp_path, capsys, folder, used):
    write(tmp_path / "train.py", "mine")
    assert (start(slurm(), folder), (tmp_path / "train.py").read_text()) == (used, "mine")
    assert capsys.readouterr().err.endswith(f", so this job records into {used}.\n")


def test_a_task_without_a_number_joins_the_run_that_its_job_is_recording():
    with mock.patch.object(liveness, "find_active_recorder", lambda _: "process 1"):
        assert [start(slurm(), force=True), start(slurm(), force=True)] == ["run", "run"]
    assert count_streams() == {"run": 2}


@pytest.mark.parametrize("variables", [{}, {"RANK": 0}, {"WORLD_SIZE": 2}, {"JOB_ID": 5}])
def test_a_stray_variable_makes_no_job(variables):
    start(variables)
    with pytest.raises(unstall.UnstallError, match="already holds a run"):
        start(variables)


def test_a_requeued_job_of_two_tasks_is_one_run_and_its_changed_command_is_named(tmp_path):
    write(tmp_path / "train.py", TRAINS)
    for restart, workers in enumerate("08"):
        arguments = ["-o", "run", "--force", "train.py", "--password", "swordfish", "--workers", workers]
        command = [*([*UNSTALL, "run"] if restart else quiet_run_command()), *arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        tasks = [
            subprocess.Popen(command, env=os.environ | environment(slurm(1, task, restart)), **pipes)
            for task in range(2)
        ]
        stdouts, stderrs = zip(*(task.communicate() for task in tasks), strict=True)
        assert stdouts == ("trained\n",) * 2
    assert any("Recorded." in stderr for stderr in stderrs)
    report = unstall.load("run")
    assert [(loader.rank, loader.batches) for loader in report.loaders] == [(0, 20), (1, 20)]
    assert report.complete and any("started 2 times" in note for note in report.notes)
    for notes in (report.notes, unstall.compare("run").notes):
        assert any("command changed" in note and "--workers 0`" in note and "--workers 8`" in note for note in notes)
    assert not any(b"swordfish" in path.read_bytes() for path in Path("run").iterdir())


def test_record_stores_its_task_in_a_job(monkeypatch):
    for name, value in environment(slurm(restart=2)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "swordfish"])
    with unstall.record("run"):
        pass
    [task] = [stream.task for stream in reader.read_run(Path("run")).streams if stream.task]
    assert (task.command, task.restart, task.counts_restarts) == ("train.py --password ***", "2 0", True)


def test_a_port_that_another_task_has_does_not_keep_a_job_from_training(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        outcome = run_quietly(tmp_path, "--prometheus", address, "--", "echo", "trained", env=environment(slurm()))
    assert outcome.stdout == "trained\n" and "without the live options" in outcome.stderr
