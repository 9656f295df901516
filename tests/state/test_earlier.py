"""`watch` reads what a process had before an attach or a fork."""

import os
import signal

import pytest
from support.cli import run_ortprobe
from support.inspecting import (
    DENSE_BYTES,
    LAYERS_BYTES,
    assert_agree,
    assert_grown,
    causes,
    inspect,
    native,
    near,
    python,
    sessions,
)
from support.serving import attaching, serving


@pytest.mark.downloads
def test_an_attach_explains_what_came_before_it_and_adds_what_follows():
    with serving(python("grown")) as server:
        with attaching(server.pid) as attachment:
            server.tell("small_run")
            before = attachment.finish()
        assert "memory had already grown to" in attachment.output
        with attaching(server.pid) as attachment:
            server.tell("grow_on")
            after = attachment.finish()["memory"]
        read = inspect(server.pid, folder=server.folder).results[0]["memory"]

    assert_grown(before["memory"])
    assert (before["verdict"], before["memory"]["end"]["parts"]["other"]) == ("clean", 0)
    # The run that was seen is too small to have grown the arena.
    assert sessions(before["memory"])["attention.onnx"]["largest_input"] == "x [2, 16, 8]"
    assert "[2, 16, 8]" not in str(before["memory"]["causes"])

    assert_agree(read["end"]["parts"], after["end"]["parts"])
    found, arena = sessions(after), causes(after)["larger-input"]
    assert found.keys() == {"attention.onnx", "negate.onnx", "layers.onnx"}
    assert after["end"]["parts"]["weights"] == near(LAYERS_BYTES, 0.1)
    assert "attention.onnx, which grew for x [128, 700, 8]" in arena["explanation"][0]
    assert "grow_on" in [frame["function"] for frame in arena["stack"]]
    earlier, later = (each for each in after["causes"] if each["cause"] == "outputs-kept")
    assert (earlier["bytes"], later["bytes"]) == (near(100 * 2**20), near(30 * 2**20))
    assert "100 live tensors" in earlier["explanation"][0] and later["stack"] and not earlier["stack"]
    assert [group["count"] for group in found["negate.onnx"]["tensors"]] == [100, 60]


@pytest.mark.downloads
@pytest.mark.parametrize("case", ["grown", "tidy"])
def test_an_attach_to_an_idle_program_in_c(case):
    with serving(native(case)) as server, attaching(server.pid, "--duration", 0.1) as attachment:
        memory = attachment.finish(None)["memory"]
    if case == "grown":
        assert_grown(memory)
        assert "AddRunConfigEntry" in " ".join(memory["advice"])
    else:
        assert causes(memory).keys() - {"freed-not-returned"} == {"weights"}


@pytest.mark.slow
def test_what_workers_inherit_is_weights():
    with serving(python("preloaded"), watch=[]) as server:
        done = run_ortprobe("snapshot", server.process.pid, "--json", server.folder / "all.json")
        os.killpg(server.process.pid, signal.SIGKILL)
    assert [result["model"] for result in done.results] == ["dense.onnx"] * 5
    for memory in (result["memory"] for result in done.results):
        assert [memory["end"]["parts"]["weights"], causes(memory)["weights"]["bytes"]] == [
            near(DENSE_BYTES)
        ] * 2
        assert [(each["model"], each["count"]) for each in memory["sessions"]] == [("dense.onnx", 1)]
        assert sessions(memory)["dense.onnx"]["weights"] == near(DENSE_BYTES)
        assert memory["end"]["parts"]["application"] < 60e6
        assert {each["when"] for each in memory["causes"] if each["cause"] != "application"} == {"load"}


@pytest.mark.slow
def test_the_tensors_of_sessions_that_were_seen_being_made():
    with serving(python("grown"), watch=[]) as server:
        done = run_ortprobe("snapshot", server.process.pid, "--json", server.folder / "now.json")
        os.killpg(server.process.pid, signal.SIGKILL)
    kept = {"element_type": "float32", "shape": [4096, 64], "count": 100, "bytes": 100 * 2**20}
    found = {model: each["tensors"] for model, each in sessions(done.results[0]["memory"]).items()}
    assert found == {"negate.onnx": [kept], "attention.onnx": [], "dense.onnx": []}
