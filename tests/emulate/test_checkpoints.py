"""The sizes, files and content of checkpoints, and which earlier files a save may replace."""

import dataclasses
import os
import stat
import sys
import tracemalloc
import zipfile
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.checkpoints import layout
from unstall.emulate.checkpoints.checkpointer import MARKER_NAME, Checkpointer, check_checkpoints
from unstall.emulate.checkpoints.layout import CheckpointFile, Tensor
from unstall.emulate.checkpoints.torch_format import PIECE_BYTES, TensorContent, plan_archive
from unstall.emulate.config.workload import Checkpoint, Model, Parallelism, Transformer, Workload
from unstall.emulate.schedule import CheckpointId
from unstall.emulate.storage import LocalStore, checkpoint_store

FIRST, STEP = CheckpointId(1, 1), "global_epoch1_step1"
BLOB = "model_states-0.pt"
DTYPES = {
    "int8": torch.int8, "uint8": torch.uint8, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32,
    "fp64": torch.float64,
}  # fmt: skip


def transformer(layers=4, shape=(1000, 64, 256, 8, 2), **parallelism):
    shape = Transformer(**dict(zip(Transformer.__annotations__, shape, strict=True)))
    return Model(type="transformer", num_layers=layers, transformer=shape, parallelism=Parallelism(**parallelism))


def blob(size=100_000, **parallelism):
    return Model(model_size_bytes=size, parallelism=Parallelism(**parallelism))


def make_workload(model, folder="unused", **settings):
    return Workload(model=model, framework="pytorch", checkpoint=Checkpoint(checkpoint_folder=str(folder), **settings))


def checkpointers(workload, hosts="a"):
    """Return a checkpointer for each rank. Each letter of `hosts` is the host of one rank."""
    return [
        Checkpointer(workload, SimpleNamespace(rank=rank, size=len(hosts), hosts=hosts)) for rank in range(len(hosts))
    ]


def write_checkpoint(workload, ranks=1, checkpoint=FIRST):
    check_checkpoints(workload, ranks, [checkpoint], [])
    total = 0
    for checkpointer in checkpointers(workload, "a" * ranks):  # Each rank is done before the next prepares.
        checkpointer.prepare(checkpoint)
        total += checkpointer.save(checkpoint)
    return total


def lengths(state):
    return {key: lengths(value) for key, value in state.items()} if isinstance(state, dict) else len(state)


def stored_lengths(folder):
    return {path.stem: lengths(torch.load(path, weights_only=True)) for path in (folder / STEP).glob("*.pt")}


@pytest.mark.parametrize(
    ("layers", "shape", "parallelism", "ranks", "parameters", "gib"),
    [
        (32, (4096, 14336, 32, 8), (1, 1, 3), 8, 8_030_261_248, 104.70),
        (80, (8192, 28672, 128, 8), (8, 1, 3), 64, 69_882_617_856, 911.21),
        (126, (16384, 53248, 128, 8), (8, 32, 1), 512, 405_853_388_800, 5292.25),
        (128, (25872, 98304, 192, 32), (8, 64, 1), 1024, 1_183_035_102_480, 15426.59),
    ],
)
def test_the_mlperf_models_have_their_sizes(layers, shape, parallelism, ranks, parameters, gib):
    model = transformer(
        layers, (128256, *shape), tensor=parallelism[0], pipeline=parallelism[1], zero_stage=parallelism[2]
    )
    assert layout.count_parameters(model) == parameters
    assert round(layout.total_bytes(make_workload(model), ranks) / 2**30, 2) == gib


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 3), st.integers(0, 26), st.booleans())
def test_totals_are_those_of_the_ranks_and_no_two_share_a_file(tensor, pipeline, data, zero, ranks, listed):
    pipeline = 1 if zero == 3 else pipeline
    model = transformer(tensor=tensor, pipeline=pipeline, data=data, zero_stage=zero)
    if listed:
        model = dataclasses.replace(model, type=None, layer_parameters=(50, 7), optimization_groups=(9,))
    workload, ranks = make_workload(model, mode="subset"), 1 + ranks % (tensor * pipeline * data)
    layout.check_parallelism(workload, ranks)
    files = [file for rank in range(ranks) for file in layout.rank_files(workload, rank, ranks)]
    assert layout.total_bytes(workload, ranks) == sum(file.bytes for file in files)
    assert layout.count_files(workload, ranks) == len({file.name for file in files}) == len(files)


def test_a_subset_plays_the_first_ranks_of_the_job():
    whole = make_workload(transformer(tensor=2, zero_stage=3))
    part = make_workload(transformer(tensor=2, zero_stage=3, data=4), mode="subset")
    assert [layout.rank_files(part, rank, 3) for rank in range(3)] == [
        layout.rank_files(whole, rank, 8) for rank in range(3)
    ]
    assert (layout.min_ranks(whole), layout.min_ranks(part)) == (2, 1)


@pytest.mark.parametrize(
    ("model", "mode", "ranks", "message"),
    [
        (transformer(tensor=2, pipeline=2), "default", 9, "multiple of 4, such as 8 or 12"),
        (transformer(tensor=2, pipeline=2), "default", 1, "such as 4 or 8"),
        (transformer(data=2), "default", 2, "checkpoint.mode=subset"),
        (transformer(), "subset", 2, "needs model.parallelism.data"),
        (transformer(data=2), "subset", 3, "at most 2 ranks"),
        (transformer(pipeline=2, zero_stage=3), "default", 2, "ZeRO 3"),
        (transformer(pipeline=5), "default", 5, "every stage needs a layer"),
        (transformer(tensor=0), "default", 1, "tensor is 0"),
        (transformer(zero_stage=4), "default", 1, "zero_stage is 4"),
        (transformer(10**9), "default", 1, "10,000 layers"),
        (transformer(-1), "default", 1, "nothing to checkpoint"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, model, mode, ranks, message):
    with pytest.raises(UsageError, match=message):
        check_checkpoints(make_workload(model, tmp_path, mode=mode), ranks, [FIRST], [])


def test_pipeline_stages_write_a_file_for_each_layer(tmp_path):
    workload = make_workload(transformer(pipeline=2, zero_stage=1), tmp_path)
    assert (
        write_checkpoint(workload, 4) == sum(rank.load(FIRST) for rank in checkpointers(workload, "aaaa")) == 5_141_376
    )
    block = {"0": 64, "1": 6144, "2": 4096, "3": 64, "4": 32768, "5": 16384}
    layers = {(0, 0): {"0": 64000}, (5, 1): {"0": 64000}, (6, 1): {"0": 64}}
    layers |= dict.fromkeys([(1, 0), (2, 0), (3, 1), (4, 1)], block)
    optimizer = dict(zip("012345", [366_144 // 4, 320] * 3, strict=True))
    assert stored_lengths(tmp_path) == {
        **{f"layer_{index}-model_{part}_model_states": sizes for (index, part), sizes in layers.items()},
        **{f"zero_pp_rank_{data}_mp_rank_{part}_optim_states": optimizer for data in (0, 1) for part in (0, 1)},
    }


@pytest.mark.parametrize(
    ("zero", "models", "optimizers", "embedding", "share"),
    [
        (0, ["zero_pp_rank_0_mp_rank_0"], 1, 64000, 366_144),
        (2, ["model_0"], 2, 64000, 183_072),
        (3, ["zero_pp_rank_0_mp_rank_0", "zero_pp_rank_1_mp_rank_0"], 2, 32000, 183_072),
    ],
)
def test_the_zero_stage_decides_who_writes_what(tmp_path, zero, models, optimizers, embedding, share):
    write_checkpoint(make_workload(transformer(zero_stage=zero), tmp_path), 2)
    states = stored_lengths(tmp_path)
    assert [states.pop(f"{name}_model_states")["0"] for name in models] == [{"0": embedding}] * len(models)
    assert [state["0"] for state in states.values()] == [share] * optimizers


def test_explicit_lists_are_bytes_and_layers_that_dlio_shares_are_accepted(tmp_path):
    lists = {"num_layers": 2, "layer_parameters": (40_000, 0, 10), "optimization_groups": (30, 5)}
    workload = make_workload(dataclasses.replace(blob(9, tensor=2), **lists), tmp_path)
    assert write_checkpoint(workload, 2) == 2 * (9 + 40_010 + 105)
    states, name = stored_lengths(tmp_path), "zero_pp_rank_0_mp_rank_1_{}_states"
    assert states["model_states-1"] == {"a": 9}
    assert states[name.format("model")] == {key: {"0": 20_000, "2": 5} for key in "12"}
    assert states[name.format("optim")] == {"0": {"a": 30, "b": 30}, "1": {"a": 5, "b": 5}, "combined": 35}
    layer = {"0": torch.ones(20_000, dtype=torch.int8), "2": torch.ones(5, dtype=torch.int8)}
    torch.save({"1": layer, "2": layer}, tmp_path / STEP / f"{name.format('model')}.pt")
    check_checkpoints(workload, 2, [], [FIRST])
    assert checkpointers(workload, "aa")[1].load(FIRST) == 9 + 20_005 + 105


@pytest.mark.parametrize("datatype", DTYPES)
def test_without_randomize_tensor_all_elements_are_one(tmp_path, datatype):
    model = dataclasses.replace(transformer(), model_datatype=datatype, optimizer_datatype=datatype)
    write_checkpoint(make_workload(model, tmp_path, randomize_tensor=False))
    path = tmp_path / STEP / "zero_pp_rank_0_mp_rank_0_optim_states.pt"
    tensors = torch.load(path, mmap=True).values()
    assert {(tensor.dtype, bool((tensor == 1).all())) for tensor in tensors} == {(DTYPES[datatype], True)}
    assert zipfile.ZipFile(path).testzip() is None


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 7), st.integers(0, 17) | st.integers(0, PIECE_BYTES))
def test_the_checksum_is_known_beforehand(pieces, rest):
    content, tensor = TensorContent(random=True), Tensor(("a",), pieces * PIECE_BYTES + rest)
    for _ in range(2):
        data = b"".join(bytes(piece) for piece in content.pieces(tensor))
        assert (len(data), zlib.crc32(data)) == (tensor.bytes, content.crc(tensor))


def test_random_content_neither_repeats_nor_compresses(tmp_path):
    workload, data = make_workload(blob(2 * PIECE_BYTES + 8000, zero_stage=1), tmp_path), []
    for rank in checkpointers(workload, "aa"):
        rank.save(FIRST)
        rank.save(CheckpointId(1, 2))
    for path in tmp_path.glob("*/*.pt"):
        assert zipfile.ZipFile(path).testzip() is None
        data.append(torch.load(path)["a"].numpy().tobytes())
    message = np.sort(np.frombuffer(b"".join(data), np.uint64))
    assert len(data) == 4 and (message[1:] != message[:-1]).all()
    assert len(zlib.compress(data[0], 1)) > len(data[0])


def test_an_archive_past_4_gib_opens(tmp_path):
    file = CheckpointFile("large", (Tensor(("large",), 2**32 + 5), Tensor(("after",), 3)))
    with open(tmp_path / "sparse.pt", "wb") as stream:
        for part in plan_archive(file, lambda _: 0):
            if part == file.tensors[0]:
                stream.seek(part.bytes, os.SEEK_CUR)
            else:
                stream.write(part if isinstance(part, bytes) else b"\1\2\3")
    state = torch.load(tmp_path / "sparse.pt", mmap=True, weights_only=True)
    assert (len(state["large"]), state["after"].tolist()) == (2**32 + 5, [1, 2, 3])


def test_saving_and_loading_need_little_memory_and_no_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    workload = make_workload(blob(40 << 20), tmp_path)
    tracemalloc.start()
    try:
        assert write_checkpoint(workload) == checkpointers(workload)[0].load(FIRST) == 40 << 20
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("fsync", [False, True])
def test_fsync_covers_each_whole_file_and_then_the_folder(tmp_path, monkeypatch, fsync):
    (rank,), synced = checkpointers(make_workload(transformer(), tmp_path, fsync=fsync)), []
    rank.prepare(FIRST)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    rank.save(FIRST)
    paths = [*sorted((tmp_path / STEP).glob("*.pt")), tmp_path / STEP] if fsync else []
    assert [(stat.S_ISDIR(status.st_mode), status.st_size) for status in synced] == [
        (path.is_dir(), path.stat().st_size) for path in paths
    ]


def test_recovery_rank_shift_reads_the_files_of_the_next_host(tmp_path):
    workload = make_workload(blob(zero_stage=1), tmp_path, recovery_rank_shift=True)
    write_checkpoint(workload, 4)
    (tmp_path / STEP / "model_states-1.pt").unlink()
    *others, last = checkpointers(workload, "aabb")
    assert [rank.load(FIRST) for rank in others] == [100_000] * 3
    with pytest.raises(UnstallError, match=r"model_states-1\.pt"):
        last.load(FIRST)


def test_an_earlier_checkpoint_is_replaced_whole_and_other_files_stay(tmp_path):
    write_checkpoint(make_workload(blob(zero_stage=1), tmp_path), 3)
    (tmp_path / STEP / "model_states-1.pt").write_bytes(b"")
    (tmp_path / STEP / "notes.txt").write_text("mine")
    write_checkpoint(make_workload(blob(7, zero_stage=1), tmp_path), 2)
    assert stored_lengths(tmp_path) == {"model_states-0": {"a": 7}, "model_states-1": {"a": 7}}
    assert {path.name for path in tmp_path.rglob("*") if path.suffix != ".pt"} == {STEP, MARKER_NAME, "notes.txt"}


@pytest.mark.parametrize("marked", [False, True])
def test_a_checkpoint_of_another_program_is_read_but_never_replaced(tmp_path, marked):
    workload, path = make_workload(blob(), tmp_path), tmp_path / STEP / BLOB
    write_checkpoint(workload) if marked else path.parent.mkdir()
    torch.save({"a": torch.ones(100_000, dtype=torch.int8)}, path)
    before = path.read_bytes()
    check_checkpoints(workload, 1, [], [FIRST])
    assert checkpointers(workload)[0].load(FIRST) == 100_000
    for attempt in (
        lambda: check_checkpoints(workload, 1, [FIRST], []),
        lambda: checkpointers(workload)[0].save(FIRST),
    ):
        with pytest.raises(UnstallError, match=f"{BLOB} is in the way"):
            attempt()
    assert path.read_bytes() == before


def test_a_link_is_not_written_through(tmp_path):
    workload, path = make_workload(blob(), tmp_path), tmp_path / STEP / BLOB
    write_checkpoint(workload)
    path.unlink()
    path.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UnstallError, match="in the way"):
        checkpointers(workload)[0].save(FIRST)


def test_checkpoints_to_read_must_be_there_and_fit(tmp_path):
    workload = make_workload(blob(zero_stage=1), tmp_path)
    check_checkpoints(workload, 1, [FIRST], [FIRST])
    write_checkpoint(workload)
    with pytest.raises(UnstallError, match=r"no checkpoint .*step2"):
        check_checkpoints(workload, 1, [], [FIRST, CheckpointId(1, 2)])
    with pytest.raises(UnstallError, match=r"model_states-1\.pt is missing"):
        check_checkpoints(workload, 2, [], [FIRST])
    for size in (50_000, 200_000):
        with pytest.raises(UnstallError, match=f"tensors in it have {size:,}"):
            check_checkpoints(make_workload(blob(size), tmp_path), 1, [], [FIRST])
    for size, message in (((tmp_path / STEP / BLOB).stat().st_size - 1, "cut short"), (500, "has 500 bytes")):
        os.truncate(tmp_path / STEP / BLOB, size)
        with pytest.raises(UnstallError, match=message):
            checkpointers(workload)[0].load(FIRST)


def test_room_counts_what_is_replaced_only_in_its_turn(tmp_path, monkeypatch):
    workload = make_workload(blob(), tmp_path)
    write_checkpoint(workload, checkpoint=CheckpointId(1, 3))
    monkeypatch.setattr(LocalStore, "free_bytes", lambda _: 150_000)
    check_checkpoints(workload, 1, [CheckpointId(1, step) for step in (3, 4)], [])
    with pytest.raises(UnstallError, match=r"3 checkpoints .* but 150 kB is free"):
        check_checkpoints(workload, 1, [CheckpointId(1, step) for step in (1, 2, 3)], [])


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / STEP).write_text("a file")
    for folder in (tmp_path, tmp_path / STEP / "below"):
        with pytest.raises(UnstallError, match=f"Cannot .*{STEP}"):
            check_checkpoints(make_workload(blob(), folder), 1, [FIRST], [])


def test_tensorflow_is_refused_by_name_where_it_cannot_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for folder, message in (("unused", "TensorFlow, which is not installed"), ("s3://bucket", "object store")):
        with pytest.raises(UnstallError, match=f"{message}.*framework=pytorch"):
            check_checkpoints(
                dataclasses.replace(make_workload(blob(), folder), framework="tensorflow"), 1, [FIRST], []
            )


@pytest.mark.slow
def test_an_object_store_holds_the_same_archives(s3):
    workload = dataclasses.replace(make_workload(blob(PIECE_BYTES * 2), "checkpoints-test", fsync=True), storage=s3)
    assert (
        write_checkpoint(workload)
        == write_checkpoint(workload)
        == checkpointers(workload)[0].load(FIRST)
        == PIECE_BYTES * 2
    )
    check_checkpoints(workload, 1, [], [FIRST])
    store = checkpoint_store(workload)
    assert list(store.list_folder(store.root)) == [f"{STEP}/"]
    with store.open(store.path(STEP, "model_states-0.pts3")) as stream:
        assert zipfile.ZipFile(stream).testzip() is None
