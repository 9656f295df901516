"""Settings for every test. The `ort` fixture comes from the package's own pytest plug-in."""

import compileall
import os
from pathlib import Path

import pytest

# Official ONNX Runtime builds upload telemetry unless this is set before they load. Children inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
# A developer's own choice of runtime must not change what the tests run against.
os.environ.pop("ORTPROBE_LIB", None)

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """As pip does. With PYTHONDONTWRITEBYTECODE set, each command would compile a checkout anew."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(__file__).parents[1] / "ortprobe", quiet=2)
