"""Checkpoints in TensorFlow's format."""

import os

import pytest
import tensorflow as tf

from unstall.common.errors import UnstallError
from unstall.emulate.checkpoints.checkpointer import Checkpointer, check_checkpoints
from unstall.emulate.config.workload import Checkpoint, Model, Transformer, Workload
from unstall.emulate.ranks import Ranks
from unstall.emulate.schedule import CheckpointId

FIRST, STEP, BLOB = CheckpointId(1, 1), "global_epoch1_step1", "model_states-0.pb-1"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def make_workload(folder, model=None, **settings):
    return Workload(model=model or Model(), checkpoint=Checkpoint(checkpoint_folder=str(folder), **settings))


def test_tensorflow_finds_the_keys_types_and_values(tmp_path, monkeypatch):
    shape = Transformer(vocab_size=10, hidden_size=8, ffn_hidden_size=16, num_attention_heads=2, num_kv_heads=1)
    model = Model(type="transformer", num_layers=1, transformer=shape, model_datatype="bf16")
    checkpointer, synced = (
        Checkpointer(make_workload(tmp_path, model, randomize_tensor=False, fsync=True), Ranks()),
        set(),
    )
    checkpointer.prepare(FIRST)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    assert checkpointer.save(FIRST) == checkpointer.load(FIRST) == 760 * 2 + 3 * (760 + 40) * 4
    assert synced == {path.stat().st_ino for path in (tmp_path / STEP, *tmp_path.glob("*/zero*"))}
    reader = tf.train.load_checkpoint(str(tmp_path / STEP / "zero_pp_rank_0_mp_rank_0_model_states.pb-1"))
    values = reader.get_tensor("1/4" + VALUE)
    assert (values.dtype.name, values.tolist()) == ("bfloat16", [1] * 256)


def test_a_checkpoint_is_replaced_with_new_content_and_damage_is_named(tmp_path):
    workload, seen = make_workload(tmp_path), set()
    for _ in range(2):
        check_checkpoints(workload, 1, [FIRST], [FIRST])
        checkpointer = Checkpointer(workload, Ranks())
        checkpointer.save(FIRST)
        seen.add(tf.train.load_variable(str(tmp_path / STEP / BLOB), "a" + VALUE).tobytes())
    assert [len(data) for data in seen] == [10240, 10240]
    for suffix in (".data-00000-of-00001", ".index"):
        os.truncate(tmp_path / STEP / (BLOB + suffix), 100)
        with pytest.raises(UnstallError, match="has 100 bytes"):
            check_checkpoints(workload, 1, [], [FIRST])
        with pytest.raises(UnstallError, match=f"TensorFlow cannot read .*{BLOB}"):
            checkpointer.load(FIRST)


def test_a_checkpoint_that_dlio_wrote_over_ours_is_read_but_not_replaced(tmp_path):
    workload = make_workload(tmp_path)
    checkpointer = Checkpointer(workload, Ranks())
    checkpointer.save(FIRST)
    tf.train.Checkpoint(a=tf.Variable(tf.ones(10240, tf.int8))).save(str(tmp_path / STEP / "model_states-0.pb"))
    check_checkpoints(workload, 1, [], [FIRST])
    assert checkpointer.load(FIRST) == 10240
    with pytest.raises(UnstallError, match="in the way"):
        check_checkpoints(workload, 1, [FIRST], [])


def test_a_model_larger_than_memory_is_refused(tmp_path):
    with pytest.raises(UnstallError, match=r"in memory: 1,000 TB.*framework=pytorch"):
        Checkpointer(make_workload(tmp_path, Model(model_size_bytes=10**15)), Ranks())
