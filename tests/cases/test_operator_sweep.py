"""ONNX's own operator test models raise no false alarm."""

import re
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper
from support import build, downloads, models

pytestmark = pytest.mark.downloads


def sweep(folder, version):
    script = build.ROOT / "scripts" / "sweep_onnx_models.py"
    command = [sys.executable, script, folder, "--lib", downloads.runtime(version)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    totals = {name: int(count) for count, name in re.findall(r"(\d+) (\w+)", done.stdout.splitlines()[-1])}
    return done, totals


def test_over_a_thousand_models_are_clean():
    done, totals = sweep(downloads.onnx_test_data(), "1.32.0")
    assert done.returncode == 0, done.stdout
    assert totals["clean"] > 1000
    assert totals["clean"] + totals["unsupported"] == totals["models"]


@pytest.mark.parametrize(
    ("version", "verdict", "status"), [("1.14.0", "findings", 1), ("1.15.1", "clean", 0)]
)
def test_the_sweep_finds_a_real_leak(tmp_path, version, verdict, status):
    models.save(models.qgemm(), tmp_path / "model.onnx")
    (tmp_path / "test_data_set_0").mkdir()
    data = numpy_helper.from_array(np.zeros((32, 64), np.uint8)).SerializeToString()
    (tmp_path / "test_data_set_0" / "input_0.pb").write_bytes(data)
    done, totals = sweep(tmp_path, version)
    assert (done.returncode, totals[verdict]) == (status, 1), done.stdout
