"""The examples' download, against a server of our own."""

import download
import pytest
from support import serving

DATA = b"\x89HDF" + bytes(200_000)


def test_it_is_fetched_once(tmp_path):
    with serving(DATA) as url:
        assert download.fetch(url, tmp_path / "a" / "x", b"\x89HDF").read_bytes() == DATA
    assert download.fetch(url, tmp_path / "a" / "x", b"\x89HDF").read_bytes() == DATA


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"body": DATA, "length": 300_000}, "stopped after 200,004 of 300,000"),
        ({"body": b"<html>Please log in"}, "not the kind of file"),
        ({"body": b"", "status": 404}, "404"),
    ],
)
def test_a_failure_leaves_no_file(tmp_path, answer, message):
    with serving(**answer) as url, pytest.raises(download.DownloadError, match=message):
        download.fetch(url, tmp_path / "x", b"\x89HDF")
    assert list(tmp_path.iterdir()) == []
