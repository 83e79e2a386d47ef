"""Real training frameworks, recorded in this process so that each is imported once."""

import importlib
import json
import runpy
from pathlib import Path

import pytest
import torch
import torchvision
from torchvision.transforms import v2

PROGRAMS = Path(__file__).parent / "programs"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def photos(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PROGRAMS)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("photos")


@pytest.mark.parametrize("framework", ["lightning", "transformers", "timm", "webdataset", "torchdata"])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_loader_is_recorded_once_with_its_samples(photos, recorded, monkeypatch, capsys, framework, workers):
    monkeypatch.setattr(photos, "WORKERS", workers)
    report = recorded(lambda: runpy.run_path(str(PROGRAMS / f"with_{framework}.py"), run_name="__main__"))
    samples_by_role = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [(loader.role, loader.samples) for loader in report.loaders] == list(samples_by_role.items())
    for loader in report.loaders:  # each has a graph of its own, whose last node counted its batches
        assert loader.graph[-1].elements == loader.batches
        assert sum(node.name.endswith("DataLoader") for node in loader.graph) == 1
    assert report.complete
    assert [note for note in report.notes if not note.startswith(("Other programs", "Not checked"))] == []

    training = report.loaders[0]
    assert (training.epoch_count, training.num_workers) == (2, workers)
    assert training.seconds - training.wait_seconds >= (training.batches - 6) * photos.STEP_SECONDS
    assert "fetch" in [stage.name for stage in training.stages]
    if not workers:
        assert training.wait_seconds >= 0.9 * training.samples * photos.FETCH_SECONDS
        assert report.verdict == "input-bound"


@pytest.mark.parametrize("transforms", [torchvision.transforms, v2], ids=["v1", "v2"])
def test_a_librarys_transform_is_the_stage_where_no_frame_is_the_users(photos, recorded, transforms):
    for number in range(40):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"photos/{number % 2}/{number}.jpg").write_bytes(photos.jpeg(number))
    prepare = [transforms.Resize(160), transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float)]
    dataset = torchvision.datasets.ImageFolder("photos", transforms.Compose([*prepare, transforms.GaussianBlur(41)]))
    top_stage = recorded(lambda: list(torch.utils.data.DataLoader(dataset, 8))).loaders[0].stages[0]
    assert top_stage.name == "GaussianBlur" and top_stage.location.startswith("torchvision/transforms/")
