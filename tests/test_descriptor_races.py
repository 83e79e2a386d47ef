"""The program takes a descriptor's number while the recorder's thread is in the middle of a flush."""

import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from unstall.runfile.writer import StreamWriter


@pytest.mark.parametrize(("module", "call"), [(os, "open"), (fcntl, "fcntl"), (os, "lseek"), (os, "write")])
def test_the_program_s_file_is_neither_written_nor_closed(tmp_path, monkeypatch, module, call):
    writer, taken, real = StreamWriter(str(tmp_path), "consumer"), [], getattr(module, call)
    with (tmp_path / "own").open("wb") as own:
        lowest = os.dup(own.fileno())
        os.close(lowest)

        def then_the_program_runs(*arguments):
            result = real(*arguments)
            taken.append(os.dup2(own.fileno(), lowest))
            return result

        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            patch.setattr(module, call, then_the_program_runs)
            pool.submit(writer.flush).result()
        assert os.path.sameopenfile(taken[0], own.fileno())
        os.close(taken[0])
    writer.flush()
    assert (tmp_path / "own").read_bytes() == b""
    assert next(tmp_path.glob("consumer-*")).read_bytes().count(b'"process"') == 1
