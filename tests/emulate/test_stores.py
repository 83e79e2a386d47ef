"""Local and S3 stores. The S3 tests use a server of their own on loopback."""

import http.server
import multiprocessing
import pickle
import socket
import threading
from dataclasses import replace

import pytest

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.config.workload import Checkpoint, Dataset, Storage, Workload
from unstall.emulate.storage import checkpoint_store, data_store


def store_at(storage, folder):
    return data_store(Workload(storage=storage, dataset=Dataset(data_folder=folder)))


def names(store):
    return sorted(store.list_folder(store.root))


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "local":
        return store_at(Storage(storage_root=str(tmp_path)), "data")
    return store_at(request.getfixturevalue("s3"), tmp_path.name)


def write(store, name, data):
    with store.create(store.path(name)) as file:
        file.write(data)


@pytest.mark.parametrize(
    ("kind", "root", "folder", "find_store", "expected"),
    [
        ("local_fs", "./", "./data/", data_store, "data"),
        ("parallel_fs", "/mnt", "data", data_store, "/mnt/data"),
        ("local_fs", "/mnt", "/data", data_store, "/data"),
        ("local_fs", "/mnt", "saved", checkpoint_store, "saved"),
        ("local_fs", "./", "s3://bucket/a/", data_store, "s3://bucket/a"),
        ("s3", "bucket", "s3://bucket", data_store, "s3://bucket"),
        ("s3", "bucket", "./data/", data_store, "s3://bucket/data"),
        ("s3", "s3://bucket/a", "saved", checkpoint_store, "s3://bucket/a/saved"),
    ],
)
def test_where_a_folder_is(kind, root, folder, find_store, expected):
    storage, checkpoint = Storage(storage_type=kind, storage_root=root), Checkpoint(checkpoint_folder=folder)
    workload = Workload(storage=storage, dataset=Dataset(data_folder=folder), checkpoint=checkpoint)
    store = find_store(workload)
    assert (store.root, store.is_local) == (expected, not expected.startswith("s3:"))


@pytest.mark.parametrize(
    ("kind", "folder", "message"),
    [("aistore", "data", "aistore"), ("local_fs", "gs://bucket", "gs://"), ("s3", "data", "No S3 bucket")],
)
def test_what_cannot_be_used_is_refused_by_name(kind, folder, message):
    with pytest.raises(UsageError, match=message):
        store_at(Storage(storage_type=kind), folder)


def test_files_are_written_listed_read_and_removed(store):
    assert names(store) == [] and store.size(store.path("a")) is None
    assert (store.free_bytes() is not None) == store.is_local
    store.make_folder(store.path("sub"))
    write(store, "a", b"0123456789")
    write(store, "sub/b", b"")
    store.remove([store.path("sub")])
    assert names(store) == ["a", "sub/"]
    assert (store.size(store.path("a")), store.size(store.path("sub/b"))) == (10, 0)
    with pickle.loads(pickle.dumps(store)).open(store.path("a")) as file:
        file.seek(4)
        assert (file.readinto(buffer := bytearray(2)), buffer, file.read()) == (2, b"45", b"6789")
    store.remove([store.path("a"), store.path("absent")])
    with pytest.raises(UnstallError, match=f"Cannot read {store.path('a')}"):
        store.open(store.path("a"))


def test_a_file_appears_whole_or_not_at_all(store, monkeypatch):
    monkeypatch.setattr("unstall.emulate.storage._PART_BYTES", 5 << 20)
    store.make_folder(store.root)
    with pytest.raises(KeyboardInterrupt), store.create_atomic(store.path("a")) as file:
        file.write(bytes(6 << 20))
        raise KeyboardInterrupt
    assert names(store) == []
    with store.create_atomic(store.path("a")) as file:
        file.writelines([bytes(6 << 20), b"end"])
        assert store.size(store.path("a")) is None
    assert store.size(store.path("a")) == (6 << 20) + 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_has_connections_of_its_own(s3):
    store = store_at(s3, "forked")
    write(store, "parent", b"1")
    worker = multiprocessing.get_context("fork").Process(target=write, args=(store, "child", b"22"), daemon=True)
    worker.start()
    worker.join(60)
    assert (worker.exitcode, store.size(store.path("child"))) == (0, 2)


def names_at(s3, address):
    options = replace(s3.storage_options, endpoint_url=address)
    store = store_at(replace(s3, storage_options=options), "data")
    return names(store)


@pytest.mark.slow
def test_a_missing_bucket_is_named(s3):
    with pytest.raises(UnstallError, match="there is no bucket absent"):
        store_at(s3, "s3://absent/data").size("s3://absent/data/a")


@pytest.mark.slow
def test_a_refused_connection_is_explained(s3):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # The port is held, but nothing listens on it.
        with pytest.raises(UnstallError, match=r"http://127.0.0.1:\d+ does not answer.*endpoint_url"):
            names_at(s3, f"http://127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.slow
def test_a_wrong_key_is_explained_at_once_and_not_repeated(s3):
    requests = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(403)
            self.end_headers()
            self.wfile.write(b"<Error><Code>InvalidAccessKeyId</Code><Message>No key dummy-key here</Message></Error>")

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(UnstallError, match=r"access is refused \(No key \*\*\* here\).*access_key_id"):
            names_at(s3, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert len(requests) == 1
