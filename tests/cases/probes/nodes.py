"""Models of the operator in fixtures/node_ops.c, which test_nodes.py writes."""

import threading

import numpy as np

LIBRARY = "./libnode_ops.so"


def _runs(model):
    def probe(ort):
        with ort.session(f"{model}.onnx", custom_ops=[LIBRARY]) as session:
            yield lambda: session.run({"x": np.ones(4, np.float32)})

    return probe


probe_nothing = _runs("nothing")
probe_leak = _runs("leak")
probe_leak_status = _runs("leak-status")
probe_release_twice = _runs("release-twice")
probe_crash = _runs("crash")
probe_shared = _runs("shared")
probe_many = _runs("many")
probe_unnamed = _runs("unnamed")
probe_branch = _runs("branch")


def probe_leak_at_creation(ort):
    def step():
        with ort.session("leak-at-creation.onnx", custom_ops=[LIBRARY]):
            pass

    yield step


def probe_leak_outside(ort):
    """After a run, so that a node which was not left would be named."""
    with ort.session("nothing.onnx", custom_ops=[LIBRARY]) as session:
        yield lambda: (session.run({"x": np.ones(4, np.float32)}), ort.api.CreateRunOptions())


def _waits():
    threading.Event().wait()  # stands: helper


def probe_hang(ort):
    for _ in range(2):
        threading.Thread(target=_waits, daemon=True).start()
    yield from _runs("hang")(ort)
