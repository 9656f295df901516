"""The ledger agrees with a simple model over random sequences of valid and invalid calls."""

import json

import pytest
from cases.random_sequences import CREATORS
from cases.workspace import INSTALLED, builds
from support import cli, downloads

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", builds("1.12.1", "1.20.1"))
def test_random_sequences(version, tmp_path):
    library = None if version == INSTALLED else str(downloads.runtime(version))
    code = f"from cases.random_sequences import main; main({library!r}, 60)"
    exercised = json.loads(cli.run_python(code, cwd=tmp_path))
    assert exercised.keys() == {*CREATORS, "double-release", "wrong-release", "borrowed-release"}
