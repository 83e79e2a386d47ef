"""Checkpoints in TensorFlow's format."""

import os

import pytest
import tensorflow as tf

from unstall.common.errors import UnstallError
from unstall.emulate.checkpoints.checkpointer import Checkpointer, check
from unstall.emulate.config.workload import Checkpoint, Model, Transformer, Workload
from unstall.emulate.ranks import Ranks

FIRST, STEP, BLOB = (1, 1), "global_epoch1_step1", "model_states-0.pb-1"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def workload(folder, model=None, **settings):
    return Workload(model=model or Model(), checkpoint=Checkpoint(checkpoint_folder=str(folder), **settings))


def test_tensorflow_finds_the_keys_types_and_values(tmp_path, monkeypatch):
    shape = Transformer(vocab_size=10, hidden_size=8, ffn_hidden_size=16, num_attention_heads=2, num_kv_heads=1)
    model = Model(type="transformer", num_layers=1, transformer=shape, model_datatype="bf16")
    one, synced = Checkpointer(workload(tmp_path, model, randomize_tensor=False, fsync=True), Ranks()), set()
    one.prepare(*FIRST)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    assert one.save(*FIRST) == one.load(*FIRST) == 760 * 2 + 3 * (760 + 40) * 4
    assert synced == {path.stat().st_ino for path in (tmp_path / STEP, *tmp_path.glob("*/zero*"))}
    reader = tf.train.load_checkpoint(str(tmp_path / STEP / "zero_pp_rank_0_mp_rank_0_model_states.pb-1"))
    values = reader.get_tensor("1/4" + VALUE)
    assert (values.dtype.name, values.tolist()) == ("bfloat16", [1] * 256)


def test_a_checkpoint_is_replaced_with_new_content_and_damage_is_named(tmp_path):
    work, seen = workload(tmp_path), set()
    for _ in range(2):
        check(work, 1, [FIRST], [FIRST])
        one = Checkpointer(work, Ranks())
        one.save(*FIRST)
        seen.add(tf.train.load_variable(str(tmp_path / STEP / BLOB), "a" + VALUE).tobytes())
    assert [len(data) for data in seen] == [10240, 10240]
    for suffix in (".data-00000-of-00001", ".index"):
        os.truncate(tmp_path / STEP / (BLOB + suffix), 100)
        with pytest.raises(UnstallError, match="has 100 bytes"):
            check(work, 1, [], [FIRST])
        with pytest.raises(UnstallError, match=f"TensorFlow cannot read .*{BLOB}"):
            one.load(*FIRST)


def test_dlio_s_checkpoint_over_unstall_s_is_read_but_not_replaced(tmp_path):
    work = workload(tmp_path)
    one = Checkpointer(work, Ranks())
    one.save(*FIRST)
    tf.train.Checkpoint(a=tf.Variable(tf.ones(10240, tf.int8))).save(str(tmp_path / STEP / "model_states-0.pb"))
    check(work, 1, [], [FIRST])
    assert one.load(*FIRST) == 10240
    with pytest.raises(UnstallError, match="in the way"):
        check(work, 1, [FIRST], [])


def test_a_model_larger_than_memory_is_refused(tmp_path):
    with pytest.raises(UnstallError, match=r"in memory: 1,000 TB.*framework=pytorch"):
        Checkpointer(workload(tmp_path, Model(model_size_bytes=10**15)), Ranks())
