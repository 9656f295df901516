"""The folder of models and libraries in which the probe scripts run, and how their results are read."""

import os
import re
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import build, cli, downloads, models

PROBES = Path(__file__).with_name("probes")
INSTALLED = "installed"
# One build from each era of the API.
ERAS = ("1.12.1", "1.16.3", "1.20.1", "1.23.2", "1.32.0")


def builds(*versions):
    """Parameters for the installed runtime, in the quick tier, and for `versions`."""
    return [INSTALLED, *(pytest.param(version, marks=pytest.mark.downloads) for version in versions)]


def api_version(version):
    if version == INSTALLED:
        version = metadata.version("onnxruntime")
    return int(version.split(".")[1])


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.runs = {}
        named = {"relu": models.relu(), "matmul": models.matmul(), "batched": models.matmul("rows")}
        named |= {
            "qgemm": models.qgemm(),
            "layers": _layers(),
            "sequences": models.matmul("length", batch=[1]),
        }
        for operator in re.findall(r'^    \{"(\w+)", ', (build.FIXTURES / "ops.c").read_text(), re.MULTILINE):
            for twin in ("faulty", "fixed"):
                named[f"{operator}.{twin}"] = models.custom_op(f"test.{twin}", operator)
        for name, model in named.items():
            models.save(model, folder / f"{name}.onnx")
        models.external_data(folder)
        (folder / "table.bin").write_bytes(bytes(8192))
        shutil.copy(build.compile_library("ops.c"), folder)
        shutil.copy(build.compile_library("ops_reload.c"), folder / "libreload.so")
        for define in ("FORGET_TABLE", "FORGET_DOMAIN", "REFUSE"):
            shutil.copy(
                build.compile_library("ops_reload.c", defines=[define]), folder / f"lib{define.lower()}.so"
            )

    def ortprobe(self, *args, version=INSTALLED, env=None):
        library = [] if version == INSTALLED else ["--lib", downloads.runtime(version)]
        path = os.pathsep.join(filter(None, [str(cli.TESTS), os.environ.get("PYTHONPATH")]))
        return cli.run_ortprobe(*args, *library, cwd=self.folder, env={"PYTHONPATH": path, **(env or {})})

    def probe(self, script, name, version=INSTALLED):
        """The result of one probe of a script in probes/. The whole script runs, once for each build."""
        if (script, version) not in self.runs:
            self.runs[script, version] = self.ortprobe("run", PROBES / script, version=version)
        return self.runs[script, version].result(name.replace("_", "-"))

    def probe_alone(self, script, name, *options, version=INSTALLED, env=None):
        done = self.ortprobe("run", PROBES / script, "--only", name, *options, version=version, env=env)
        result = done.result(name.replace("_", "-"))
        assert done.returncode == {"clean": 0, "failed": 1}.get(result["verdict"], 3), done.output
        return result


def _layers():
    """Many weights, each too small for glibc to map it separately."""
    count, size = 400, 128
    names = ["x", *(f"t{index}" for index in range(count - 1)), "y"]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(count)]
    weights = [numpy_helper.from_array(np.full((size, size), i, np.float32), f"w{i}") for i in range(count)]
    return models.serialize(nodes, [models.tensor("x", [1, size])], [models.tensor("y", [1, size])], weights)
