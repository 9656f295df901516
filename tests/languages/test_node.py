"""The published onnxruntime-node: JavaScript's lines and words, and faults that are the binding's."""

import pytest
from support import clients, models
from support.languages import FIXTURES, marked, node_modules, places
from support.watching import assert_clean, only_fault, run_bare, watch

pytestmark = pytest.mark.downloads

WEIGHTS = 1500 * 1500 * 4


HANDLERS = ("node", "--expose-gc", FIXTURES / "handlers.js", "matmul.onnx")


@pytest.mark.parametrize("version", ["1.23.2", "newest"])
def test_kept_sessions_are_one_finding_at_the_handler_that_keeps_them(version):
    """The older one releases them as Node shuts down, and keeps a part of each released one until then."""
    env = clients.node_modules() if version == "newest" else node_modules(version)
    done = watch(*HANDLERS, "faulty", env=env)
    finding = only_fault(done, resource="OrtSession", count=30, release_with="ReleaseSession", fails=True)
    assert places(finding)[:2] == [marked("handlers.js", "open"), marked("handlers.js", "leaky")]
    assert "await session.release()" in finding["hint"]
    assert f"handlers.js:{marked('handlers.js', 'leaky')[1]} in leakyHandler" in done.stderr
    assert "onnxruntime_binding" not in done.stderr
    assert_clean(watch(*HANDLERS, "fixed", env=env))


def test_sessions_that_are_left_to_the_collector_are_finalized():
    done = watch(*HANDLERS, "dropped", env=clients.node_modules())
    finding = only_fault(done, resource="OrtSession", evidence="finalized", fails=True)
    assert finding["count"] + (finding["waiting"] or 0) == 30
    assert places(finding)[:2] == [marked("handlers.js", "open"), marked("handlers.js", "leaky")]


def test_an_es_module_on_a_worker_thread_has_its_line():
    done = watch("node", FIXTURES / "module.mjs", env=clients.node_modules())
    assert places(only_fault(done, resource="OrtSession"))[0] == marked("module.mjs", "kept")


@pytest.mark.parametrize("ending", ["return", "sigterm"])
def test_a_healthy_server_that_ends_with_its_session_open_is_clean(ending):
    done = watch("node", FIXTURES / "server.js", ending, env=clients.node_modules())
    assert_clean(done)
    assert "lost" not in [finding["evidence"] for finding in done.findings]
    assert done.stdout == run_bare("node", FIXTURES / "server.js", "return", env=clients.node_modules())


def released(version, tmp_path):
    model = models.save(models.matmul(size=1500), tmp_path / "big.onnx")
    return watch("node", FIXTURES / "released.js", model, env=node_modules(version))


def test_release_does_nothing_in_1_16_3_and_works_in_1_23_2(tmp_path):
    done = released("1.16.3", tmp_path)
    sessions = only_fault(done, resource="OrtSession", evidence="rising")
    assert done.findings[0] == sessions
    assert sessions["bytes"] >= sessions["count"] * WEIGHTS >= 10 * WEIGHTS
    assert places(sessions)[0] == marked("released.js", "create")
    assert sessions["hint"].startswith("the fault is in onnxruntime-node, which has no dispose")

    assert_clean(released("1.23.2", tmp_path))


def test_what_1_17_3_loses_in_each_run_is_its_own_fault(tmp_path):
    done = released("1.17.3", tmp_path)
    (info,) = done.failing
    assert (info["resource"], info["count"]) == ("OrtMemoryInfo", 12)
    assert places(info)[0] == marked("released.js", "run")
    assert info["hint"].startswith("the fault is in onnxruntime-node, which should call ReleaseMemoryInfo")
    assert "created by CreateCpuMemoryInfo at onnxruntime_binding.node" in done.stderr
