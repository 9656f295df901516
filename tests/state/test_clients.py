"""What `inspect` reads agrees with what the tracer has counted, on each release and in each language."""

import json

import pytest
from support import build, clients, downloads, managed, providers
from support.inspecting import (
    DENSE_BYTES,
    FIXTURES,
    assert_agree,
    assert_grown,
    beside_ledger,
    causes,
    inspect,
    inspected,
    model_folder,
    native,
    near,
    python,
    sessions,
)
from support.serving import serving

pytestmark = pytest.mark.downloads


@pytest.mark.parametrize("version", ["1.14.0", "1.16.3", "1.20.1", "1.23.2", "1.32.0"])
def test_each_release_beside_the_ledger(version):
    memory, counted = beside_ledger(native("grown", runtime=downloads.runtime(version)))
    assert_grown(memory)
    assert_agree(memory["end"]["parts"], counted)


def test_an_old_python_package_copies_its_outputs():
    memory = inspected(
        python("grown", clients.python("3.10")), env=clients.packages("3.10", "onnxruntime-package-1.16.3")
    )
    assert sessions(memory)["dense.onnx"]["weights"] == near(DENSE_BYTES)
    assert causes(memory)["application"]["bytes"] > 100 * 2**20
    # It loads weights into the arena, and frees them there once they are prepacked.
    (left,) = (each for each in memory["causes"] if "arena of dense.onnx" in each["explanation"][0])
    assert (left["cause"], left["when"], left["settings"]) == ("freed-not-returned", "load", ["shrinkage"])


def test_node_beside_the_ledger():
    memory, counted = beside_ledger(
        ["node", FIXTURES / "server.js", downloads.minilm()], clients.node_modules()
    )
    assert_agree(memory["end"]["parts"], counted)
    assert "enableCpuMemArena" in causes(memory)["larger-input"]["advice"][0]


def test_sherpa_onnx_beside_the_ledger():
    program = build.ROOT / "scripts" / "benchmark" / "real_programs.py"
    command = [
        clients.python("3.11"),
        program,
        "sherpa_onnx",
        downloads.find("silero-vad-6.3", "silero_vad.onnx"),
    ]
    memory, counted = beside_ledger(command, clients.packages("3.11", "sherpa-onnx", "sherpa-onnx-core"))
    assert_agree(memory["end"]["parts"], counted)
    assert [each["count"] for each in memory["sessions"]] == [20]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (lambda: managed.java(FIXTURES / "Heap.java", "-XX:+UseG1GC", "-Xms32m"), "-Xmx"),
        (lambda: managed.java(FIXTURES / "Heap.java", "-XX:+UseZGC"), "-Xmx"),
        (lambda: managed.csharp(FIXTURES / "Heap.cs"), "DOTNET_GCHeapHardLimit"),
    ],
    ids=["G1", "ZGC", ".NET"],
)
def test_a_managed_heap(command, advice):
    with serving(
        [*command(), model_folder() / "dense.onnx", 150], watch=["--json", "watched.json"]
    ) as server:
        read = inspect(server.pid, folder=server.folder).results[0]["memory"]
        server.finish()
        watched = json.loads((server.folder / "watched.json").read_text())["results"][0]["memory"]
    assert sessions(read)["dense.onnx"]["weights"] == near(DENSE_BYTES)
    for memory in (read, watched):
        heap, parts = causes(memory)["managed-heap"], memory["end"]["parts"]
        # What the heap took before the watcher's first reading may count as loading.
        assert parts["managed-heap"] >= max(heap["bytes"], 120e6) and heap["bytes"] >= 50e6
        assert advice in " ".join(heap["advice"])
        assert memory["cause"] == "managed-heap" and parts["other"] == 0
        assert max(parts["application"], parts["files"], parts["shared-memory"]) < 100e6


@pytest.mark.parametrize("version", ["1.15.1", "1.32.0"])
def test_a_device_arena_is_no_part_of_rss(version):
    preloaded = []
    if version == "1.32.0":
        command, env = native("cuda", runtime=providers.cuda().runtime), providers.cuda().env
        preloaded.append(providers.cuda().runtime)  # by its real path, beside which it looks for providers
    else:
        interpreter, env = providers.cuda_package(version)
        command = python("cuda", interpreter)
    memory = inspected(command, env=env | {"LD_PRELOAD": ":".join(map(str, preloaded))})
    assert memory["device"]["end"] >= memory["device"]["arena_used"] == near(DENSE_BYTES)
    assert memory["end"]["parts"]["weights"] < DENSE_BYTES / 10
    assert (causes(memory)["weights"]["on_device"], causes(memory)["weights"]["bytes"]) == (
        True,
        near(DENSE_BYTES),
    )
    # The driver's memory on the host cannot be told from the program's.
    assert (
        memory["end"]["parts"]["application"] == 0
        and len(memory["notes"]) == 1
        and "provider" in memory["notes"][0]
    )
