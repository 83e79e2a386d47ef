"""Each program in cases/, against its manifest and its own clock."""

import json
import sys

import pytest
from pytest import approx
from support import TESTS, despite_noise, profile

CASES = [case for name in ("workers", "data") for case in json.loads((TESTS / "cases" / f"{name}.json").read_text())]


def command_of(case):
    script = TESTS / "cases" / case["script"]
    if ranks := case.get("ranks"):
        return [
            "--",
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            ranks,
            script,
        ]
    return [script]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["script"])
@despite_noise
def test_case(tmp_path, case):
    outcome = profile(tmp_path, *command_of(case))
    report, truth = outcome.report, outcome.printed
    assert report.complete
    assert sum(loader.samples for loader in report.loaders if loader.role == "train") == truth["samples"]
    assert report.loaders[0].wait_seconds == approx(truth["wait_seconds"], rel=0.1, abs=0.1)
    assert case["verdict"] in (None, report.verdict)
    if case["culprit"]:
        assert report.loaders[0].stages[0].function.endswith(case["culprit"])
