"""Correct use of the API is clean, with no tolerance in bytes."""

import re

import pytest
from cases import expect
from cases.workspace import ERAS, PROBES, api_version, builds

pytestmark = pytest.mark.slow

SEQUENCES = re.findall(r"^def probe_(\w+)", (PROBES / "clean.py").read_text(), re.MULTILINE)
SINCE = {"create_op": 12, "run_async": 16, "compile_api": 22, "model_editor": 22}


@pytest.mark.parametrize("version", builds(*ERAS))
@pytest.mark.parametrize("name", SEQUENCES)
def test_sequence(workspace, name, version):
    result = workspace.probe("clean.py", name, version)
    (expect.clean if api_version(version) >= SINCE.get(name, 1) else expect.skipped)(result)
