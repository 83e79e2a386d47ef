import dataclasses
import re
import subprocess
import sys

from catalogue import cases_in
from support import TESTS, write

from unstall.analysis.findings.diagnosis import RULES
from unstall.model import report

DOCS = TESTS.parent / "docs"


def test_the_python_example_prints_what_it_says(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    done = subprocess.run(
        [sys.executable, write(tmp_path / "example.py", example)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == example.rpartition("# ")[2].strip()


def test_every_json_key_is_documented():
    records = [record for record in vars(report).values() if dataclasses.is_dataclass(record)]
    keys = {field.name for record in records for field in dataclasses.fields(record)}
    assert keys - set(re.findall(r"`(\w+)`", (DOCS / "usage.md").read_text())) == set()


def test_every_finding_is_documented_and_has_a_case():
    assert set(re.findall(r"^### `(.+)`$", (DOCS / "findings.md").read_text(), re.MULTILINE)) == RULES.keys()
    assert {case["finding"] for case in cases_in("workers", "data", "more")} - {None} == RULES.keys()
