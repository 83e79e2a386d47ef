"""Generating, resuming, replacing, finding and removing a dataset."""

import hashlib
import multiprocessing
import os
import pickle
import signal
import threading
from dataclasses import replace

import pytest
from emulating import run_on_threads

from unstall.common.errors import UnstallError
from unstall.emulate.config.workload import Dataset, Reader, Workload
from unstall.emulate.data import formats, generation
from unstall.emulate.data.listing import find_files
from unstall.emulate.data.marker import MARKER_NAME, load_marker
from unstall.emulate.ranks import Ranks
from unstall.emulate.storage import LocalStore


def workload_in(folder, **keys):
    keys = {"format": "npz", "num_files_train": 10, "num_files_eval": 2, "record_length_bytes": 400, **keys}
    return Workload(dataset=Dataset(data_folder=str(folder), **keys))


def generate(workload, ranks=None):
    return generation.generate_dataset(workload, ranks or Ranks(), lambda *_: None, print)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("theirs")


def rewrite_later(folder, name):
    plant(folder, name)
    later = (folder / MARKER_NAME).stat().st_mtime + 5
    os.utime(folder / name, (later, later))


def fail_at(monkeypatch, format, position):
    real = formats.WRITERS[format]

    def write(file):
        real(file)
        if file.position == position:
            raise OSError(28, "No space left on device")

    monkeypatch.setitem(formats.WRITERS, format, write)


def test_names_are_those_of_dlio(tmp_path):
    workload = workload_in(tmp_path / "100%d", format="tfrecord", num_subfolders_train=3, file_prefix="a%s")
    reports = []
    written = generation.generate_dataset(workload, Ranks(), lambda *report: reports.append(report), print)
    files_by_name = contents(tmp_path / "100%d")
    train = [f"train/{number % 3}/a%s_{number:02}_of_10.tfrecord" for number in range(10)]
    assert files_by_name.keys() > {*train, "valid/a%s_1_of_2.tfrecord", "index/train/a%s_07_of_10.tfrecord.idx"}
    assert len(files_by_name) == 25
    assert reports[-1] == (12, 12, written) and written == sum(map(len, files_by_name.values())) - len(
        files_by_name[MARKER_NAME]
    )
    files = pickle.loads(pickle.dumps(find_files(workload, "train")))
    assert list(files) == [f"{tmp_path}/100%d/{name}" for name in train]
    assert (files[-1], files[1:3], files.warning) == (list(files)[9], list(files)[1:3], None)


@pytest.mark.parametrize(
    ("format", "digest"),
    [
        ("npy", "d6bc91165c64"),
        ("csv", "eeec43a8d862"),
        ("tfrecord", "891ddeb02ab6"),
        ("indexed_binary", "39f9f28bf38e"),
        ("synthetic", "78aedb25004b"),
    ],
)
def test_a_seed_gives_the_same_bytes_in_every_release(tmp_path, format, digest):
    generate(workload_in(tmp_path, format=format, num_samples_per_file=2, record_length_bytes_stdev=99, seed=3))
    files = sorted((name, data) for name, data in contents(tmp_path).items() if name != MARKER_NAME)
    assert hashlib.sha256(b"".join(name.encode() + data for name, data in files)).hexdigest()[:12] == digest


@pytest.mark.parametrize("format", sorted(formats.WRITERS))
def test_bytes_do_not_depend_on_ranks_threads_or_a_resume(tmp_path, monkeypatch, format):
    def workload(name, **keys):
        return workload_in(tmp_path / name, format=format, num_samples_per_file=2, record_length_bytes_stdev=99, **keys)

    total = generate(workload("plain"))
    threaded = replace(workload("shared"), reader=Reader(write_threads=2))
    shares = [future.result() for future in run_on_threads(3, lambda ranks: generate(threaded, ranks))]
    assert sum(shares) == total and min(shares) > 0

    with monkeypatch.context() as patch, pytest.raises(UnstallError, match=r"img_04_of_10.*No space left"):
        fail_at(patch, format, 4)
        generate(workload("resumed"))
    assert not [name for name in contents(tmp_path / "resumed") if "img_04" in name]
    assert 0 < generate(workload("resumed")) < total
    assert contents(tmp_path / "plain") == contents(tmp_path / "shared") == contents(tmp_path / "resumed")


@pytest.mark.parametrize("format", ["npz", "hdf5"])
def test_processes_write_many_small_files_as_threads_do_and_stop_at_an_error(tmp_path, monkeypatch, format):
    def workload(name):
        return workload_in(tmp_path / name, format=format)

    monkeypatch.setattr(generation, "_count_writers", lambda *_: 2)
    monkeypatch.setattr(generation, "_MIN_FILES_PER_PROCESS", 6)
    reports = []
    written = generation.generate_dataset(workload("forked"), Ranks(), lambda *report: reports.append(report), print)
    assert reports[-1] == (12, 12, written)
    assert generate(replace(workload("threaded"), reader=Reader(write_threads=2))) == written
    assert contents(tmp_path / "forked") == contents(tmp_path / "threaded")

    fail_at(monkeypatch, format, 4)
    with pytest.raises(UnstallError, match=r"img_04_of_10.*No space left"):
        generate(workload("failed"))
    assert not [name for name in contents(tmp_path / "failed") if "img_04" in name or name.endswith("part")]
    assert not multiprocessing.active_children()


def test_a_writing_process_that_is_told_to_stop_leaves_the_data_unfinished(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_count_writers", lambda *_: 2)
    monkeypatch.setattr(generation, "_MIN_FILES_PER_PROCESS", 1)
    monkeypatch.setitem(formats.WRITERS, "npz", lambda file: file.position == 3 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(UnstallError, match="told to stop"):
        generate(workload_in(tmp_path))
    assert not load_marker(LocalStore(str(tmp_path))).finished


def test_a_failure_on_one_rank_ends_all_and_the_data_is_refused(tmp_path, monkeypatch):
    fail_at(monkeypatch, "npz", 5)
    errors = [
        str(future.exception()) for future in run_on_threads(2, lambda ranks: generate(workload_in(tmp_path), ranks))
    ]
    assert all(error.startswith("Rank 1") and "img_05_of_10" in error for error in errors)
    with pytest.raises(UnstallError, match=r"did not finish.*generate_data=true"):
        find_files(workload_in(tmp_path), "train")


def test_an_interrupt_stops_a_large_file_and_leaves_none_of_it(tmp_path, monkeypatch):
    started = threading.Event()

    def endless(file):
        started.set()
        for _ in file.content.pieces(10**15):
            pass

    def interrupt(*_):
        started.wait()
        raise KeyboardInterrupt

    monkeypatch.setitem(formats.WRITERS, "npz", endless)
    with pytest.raises(KeyboardInterrupt):
        generation.generate_dataset(workload_in(tmp_path), Ranks(), interrupt, print)
    assert list(contents(tmp_path)) == [MARKER_NAME]


def test_a_rerun_writes_only_what_is_missing(tmp_path):
    workload = workload_in(tmp_path, format="indexed_binary")
    generate(workload)
    before = contents(tmp_path)
    assert generate(workload_in(tmp_path, format="indexed_binary", record_length_bytes_resize=9, keep_files=False)) == 0
    (tmp_path / "train/img_03_of_10.indexed_binary.sz.idx").unlink()
    plant(tmp_path, "train/img_03_of_10.indexed_binary.unstall-part")
    assert generate(workload) == 416
    assert contents(tmp_path) == before


def test_other_parameters_replace_only_unstalls_files(tmp_path):
    generate(workload_in(tmp_path / "a", format="tfrecord", num_subfolders_train=2))
    plant(tmp_path / "a", "train/notes.txt")
    for name in "ab":
        generate(workload_in(tmp_path / name, num_files_train=3))
    kept, fresh = contents(tmp_path / "a"), contents(tmp_path / "b")
    del kept[MARKER_NAME], fresh[MARKER_NAME]
    assert kept == {**fresh, "train/notes.txt": b"theirs"}
    assert {path.name for path in (tmp_path / "a").rglob("*") if path.is_dir()} == {"train", "valid"}
    assert generate(workload_in(tmp_path / "b", num_files_train=3, seed=11)) > 0
    assert not set(fresh.values()) & set(contents(tmp_path / "b").values())


def test_someone_elses_files_are_refused_if_some_and_kept_if_all(tmp_path, capsys):
    workload = workload_in(tmp_path, num_files_train=2, num_files_eval=0)
    plant(tmp_path, "train/img_1_of_2.npz")
    for attempt in (generation.check_generation, generate):
        with pytest.raises(UnstallError, match=r"has 1 of the 2 files.*did not make .*img_1_of_2\.npz"):
            attempt(workload)
    plant(tmp_path, "train/img_0_of_2.npz")
    assert generate(workload) == 0
    assert "kept as they are" in capsys.readouterr().out
    generation.remove_dataset(workload)
    assert contents(tmp_path) == {"train/img_0_of_2.npz": b"theirs", "train/img_1_of_2.npz": b"theirs"}


def test_a_file_written_over_ours_is_no_longer_ours(tmp_path):
    generate(workload_in(tmp_path))
    rewrite_later(tmp_path, "train/img_00_of_10.npz")
    larger = workload_in(tmp_path, record_length_bytes=900)
    with pytest.raises(UnstallError, match=r"img_00_of_10\.npz was changed"):
        generate(larger)
    assert "replaced or copied" in find_files(larger, "train").warning
    generation.remove_dataset(workload_in(tmp_path))
    assert contents(tmp_path) == {"train/img_00_of_10.npz": b"theirs"}


def test_an_old_file_moved_over_ours_is_not_ours_either(tmp_path):
    generate(workload_in(tmp_path))
    plant(tmp_path, "train/img_00_of_10.npz")
    theirs, finished = tmp_path / "train/img_00_of_10.npz", (tmp_path / MARKER_NAME).stat().st_ctime
    os.utime(theirs, (1e9, 1e9))
    while theirs.stat().st_ctime <= finished:  # The file system's clock moves in steps.
        os.utime(theirs, (1e9, 1e9))
    generation.remove_dataset(workload_in(tmp_path))
    assert contents(tmp_path) == {"train/img_00_of_10.npz": b"theirs"}


def test_remove_leaves_folders_that_were_there(tmp_path):
    (tmp_path / "old/valid").mkdir(parents=True)
    for name in ("old", "new"):
        workload = workload_in(tmp_path / name, format="tfrecord", num_subfolders_train=4)
        generate(workload)
        generation.remove_dataset(workload)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "old", tmp_path / "old/valid"]


def test_too_little_disk_is_refused_but_replaced_files_count_as_free(tmp_path, monkeypatch):
    with pytest.raises(UnstallError, match=r"needs about 12,000 TB, but .* free"):
        generate(workload_in(tmp_path / "data", record_length_bytes=1e15))
    assert not (tmp_path / "data").exists()
    generate(workload_in(tmp_path))
    monkeypatch.setattr(LocalStore, "free_bytes", lambda _: 0)
    generation.check_generation(workload_in(tmp_path, seed=1))
    with pytest.raises(UnstallError, match="needs about"):
        generation.check_generation(workload_in(tmp_path, num_files_train=11))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"record_length_bytes": 900}, "generated with dataset.record_length_bytes 400, not 900"),
        ({"num_samples_per_file": 2}, "num_samples_per_file 1, not 2"),
        ({"num_files_train": 11}, "has 10 npz files, but dataset.num_files_train is 11"),
        ({"format": "npy"}, "has 0 npy files.*unstall generated npz files there"),
        ({"num_subfolders_train": 2}, "has 0 subfolders, but dataset.num_subfolders_train is 2"),
    ],
)
def test_data_that_does_not_match_the_workload_is_refused(tmp_path, keys, message):
    generate(workload_in(tmp_path))
    with pytest.raises(UnstallError, match=message):
        find_files(workload_in(tmp_path, **keys), "train")


def test_a_dataset_with_other_content_is_not_removed(tmp_path):
    generate(workload_in(tmp_path))
    generation.remove_dataset(workload_in(tmp_path, record_length_bytes=900))
    assert len(contents(tmp_path)) == 13


def test_a_compression_that_the_format_lacks_is_pointed_out(tmp_path, capsys):
    generate(workload_in(tmp_path, compression="xz"))
    assert capsys.readouterr().out == "The format npz has no xz compression, so the files are not compressed.\n"
    assert generate(workload_in(tmp_path)) == 0


def test_a_marker_of_another_version_is_refused(tmp_path):
    generate(workload_in(tmp_path))
    path = tmp_path / MARKER_NAME
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UnstallError, match="another version of unstall"):
        find_files(workload_in(tmp_path), "train")


@pytest.mark.parametrize("text", ["", "[]", '{"finished": true}', "[" * 100_000], ids=len)
def test_a_damaged_marker_is_named(tmp_path, text):
    (tmp_path / MARKER_NAME).write_text(text)
    with pytest.raises(UnstallError, match=r"unstall-dataset\.json is damaged"):
        generate(workload_in(tmp_path))


def test_part_of_a_larger_dataset_is_used_with_a_warning(tmp_path):
    generate(workload_in(tmp_path))
    files = find_files(workload_in(tmp_path, num_files_train=2, record_length_bytes=400.7), "train")
    assert [os.path.basename(path) for path in files] == ["img_00_of_10.npz", "img_01_of_10.npz"]
    assert "has 10 npz files; only 2 are used" in files.warning


def test_any_names_are_found_and_sorted_by_base_name(tmp_path):
    plant(tmp_path, "train/dog/é.JPEG", "train/dog/a.jpeg", "train/cat/b.jpeg", "train/cat/._b.jpeg", "train/cat/c.txt")
    workload = workload_in(tmp_path, format="jpeg", num_files_train=3, num_subfolders_train=2)
    files = pickle.loads(pickle.dumps(find_files(workload, "train")))
    assert list(files) == [f"{tmp_path}/train/{name}" for name in ("dog/a.jpeg", "cat/b.jpeg", "dog/é.JPEG")]
    with pytest.raises(UnstallError, match=r"has 2 subfolders.*Set it to 2"):
        find_files(workload_in(tmp_path, format="jpeg"), "train")
    with pytest.raises(UnstallError, match=r"valid has 0 jpeg files.*generate_data=true"):
        find_files(workload, "valid")


def test_skip_listing_checks_some_names_and_keeps_none(tmp_path):
    workload = workload_in(tmp_path, num_files_train=10**6, skip_listing=True, listing_validation_interval=400_000)
    plant(tmp_path, *(f"train/img_{number:07}_of_1000000.npz" for number in (0, 800_000, 999_999)))
    with pytest.raises(UnstallError, match=r"img_0400000_of_1000000\.npz is missing"):
        find_files(workload, "train")
    plant(tmp_path, "train/img_0400000_of_1000000.npz")
    files = find_files(workload, "train")
    assert len(files) == 10**6 and files[123].endswith("img_0000123_of_1000000.npz")
    assert len(pickle.dumps(files)) < 1000


@pytest.mark.slow
def test_a_bucket_is_resumed_and_replaced_like_a_folder(s3):
    workload = replace(workload_in("folder", num_files_train=3, num_files_eval=0, num_subfolders_train=2), storage=s3)
    total = generate(workload)
    files = find_files(workload, "train")
    files.store.remove([files[1]])
    assert (generate(workload), generate(workload)) == (total / 3, 0)
    generate(replace(workload_in("folder", num_files_train=1, num_files_eval=0), storage=s3))
    assert list(files.store.list_folder(files.store.path("train"))) == ["img_0_of_1.npz"]
