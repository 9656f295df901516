"""Under `watch`, several processes are one service, in which a shared page counts once."""

import json
import sys

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import inspecting
from support.inspecting import DENSE_BYTES, near
from support.processes import wait_until
from support.serving import native, serving

pytestmark = pytest.mark.slow

LIMIT = 2_000_000_000
# Three workers run the model, and a fourth stays idle.
PRELOADED = """
import os, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for worker in range(4):
    done, tell = os.pipe()
    if not os.fork():
        own = numpy.ones(20_000_000, numpy.uint8)
        if worker:
            session.run(None, {"x": numpy.ones((1, 2048), "f")})
        os.write(tell, b"."), sys.stdin.read(), os._exit(0)
    os.read(done, 1)
print("ready", os.getpid(), flush=True)
for worker in range(4):
    os.wait()
"""


def pss_of(pid):
    """Less that of files, which changes with what else runs on the machine."""
    family = (psutil.Process(pid), *psutil.Process(pid).children())
    return sum(each.pss for process in family for each in process.memory_maps() if each.path.startswith("["))


def assert_counted_once(service, pss):
    assert service["pss"] == sum(service["parts"].values())
    assert service["pss"] - service["parts"]["files"] == near(pss, 0.1)
    assert service["parts"]["weights"] == near(DENSE_BYTES, 0.1)
    assert (service["processes"], service["limit"]) == (5, LIMIT)
    assert service["rss"] > 5 * DENSE_BYTES


def test_preloaded_workers_count_their_weights_once_in_every_output(tmp_path):
    (tmp_path / "memory.max").write_text(f"{LIMIT}\n")
    saved, metrics, page = (tmp_path / name for name in ("r.json", "m.prom", "r.html"))
    flags = ["--interval", 3, "--json", saved, "--metrics", metrics, "--html", page]
    command = [sys.executable, "-c", PRELOADED, inspecting.model_folder() / "dense.onnx"]

    def has_them_all():
        return saved.exists() and len((report := json.loads(saved.read_text()))["results"]) == 4 and report

    with serving(command, watch=flags, env={"ORTPROBE_CGROUPS": str(tmp_path)}) as server:
        pss = pss_of(server.pid)
        assert_counted_once(wait_until(has_them_all, 300)["service"], pss)
        done = server.snapshot(pid=server.process.pid)
        families = {each.name: each.samples for each in text_string_to_metric_families(metrics.read_text())}
        assert server.finish() == 0, server.errors
        shown = server.errors
    assert_counted_once(done.report["service"], pss)
    assert done.report["service"]["parts"]["application"] > 4 * 20e6
    assert "5 processes: " in done.stdout and "of a limit of 2 GB" in done.stdout
    parts = {each.labels["part"]: each.value for each in families["ortprobe_memory_bytes"]}
    assert (sum(parts.values()) - parts["files"], parts["weights"]) == (
        near(pss, 0.1),
        near(DENSE_BYTES, 0.1),
    )
    assert families["ortprobe_memory_limit_bytes"][0].value == LIMIT
    assert_counted_once(json.loads(saved.read_text())["service"], pss)
    assert "5 processes, at their peak: " in shown and "5 processes, at their peak: " in page.read_text()


def test_one_process_is_no_service():
    with serving(native("fixed", 0), watch=["--json", "r.json"]) as server:
        assert server.snapshot(pid=server.process.pid).report["service"] is None
        server.finish()
        assert json.loads((server.folder / "r.json").read_text())["service"] is None
