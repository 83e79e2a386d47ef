"""What an emulation replaces in its output folder."""

import shutil
from contextlib import ExitStack
from datetime import datetime

import pytest
from support import TESTS

from unstall.common.errors import UsageError
from unstall.emulate.config.compose import compose
from unstall.emulate.outputs.folder import create_output_folder

STORED = TESTS / "fixtures" / "emulation-1"


def create(place, *keys, force=False):
    now = datetime(2026, 1, 1)
    composed = compose([f"hydra.run.dir={place}", *(f"++workload.{key}" for key in keys)], now=now)
    with ExitStack() as stack:
        return create_output_folder(composed, ["unstall", "emulate"], now, stack, force=force)


def test_generating_over_a_run_leaves_no_results_beside_another_configuration(tmp_path):
    shutil.copy(STORED / "summary.json", create(tmp_path))
    (tmp_path / "notes.txt").write_text("theirs")
    only_generates = ("workflow.train=false", "workflow.generate_data=true")
    with pytest.raises(UsageError, match="--force"):
        create(tmp_path, *only_generates)
    create(tmp_path, *only_generates, force=True)
    assert {path.name for path in tmp_path.iterdir()} == {".hydra", "notes.txt"}


@pytest.mark.parametrize("name", ["summary.json", "unstall-run.json", "theirs.json"])
def test_the_log_is_not_added_to_another_file(tmp_path, name):
    (tmp_path / "theirs.json").write_text("[1, 2]")
    with pytest.raises(UsageError, match=name):
        create(tmp_path, f"output.log_file={name}")


@pytest.mark.parametrize("name", ["summary.json", "7_output.json", "iostat.json", "emulation.json", "trace-0-of-1.pfw"])
def test_a_file_of_the_users_with_the_name_of_a_result_is_kept(tmp_path, name):
    (create(tmp_path) / name).write_text('{"mine": true}')
    with pytest.raises(UsageError, match=f"{name} exists, and unstall did not write it"):
        create(tmp_path, force=True)
    assert (tmp_path / name).read_text() == '{"mine": true}'


def test_an_emulation_of_format_1_is_replaced_whole_and_a_manifest_of_the_users_is_kept(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    create(tmp_path, force=True)
    assert {path.name for path in tmp_path.iterdir()} == {".hydra", "dlio.log", "unstall-run.json"}
    (tmp_path / "manifest.json").write_text("theirs")
    assert (create(tmp_path, force=True) / "manifest.json").read_text() == "theirs"


def test_a_scheduled_emulation_goes_beside_an_earlier_one_with_its_configuration(tmp_path, monkeypatch):
    first = create(tmp_path / "out", "train.epochs=7")
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    second = create(tmp_path / "out", "train.epochs=8")
    assert second == tmp_path / "out-12"
    assert ["epochs=7" in (place / ".hydra/overrides.yaml").read_text() for place in (first, second)] == [True, False]
