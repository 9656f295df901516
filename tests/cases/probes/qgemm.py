"""QGemm without the arena, beside a mistake of the caller's."""

import numpy as np
from cases.calls import Scope


def _runs(ort, *, leak_outputs=False, leak_session=False):
    api = ort.api
    with Scope(ort) as scope, ort.tensor(np.zeros((32, 64), np.uint8)) as a:
        session = api.CreateSession(scope.env(), "qgemm.onnx", scope.options(arena=False))
        if not leak_session:
            scope.own(session)

        def step():
            (y,) = api.Run(session, None, ["a"], [a], ["y"])
            if not leak_outputs:
                api.ReleaseValue(y)

        yield step


def probe_leaked_outputs(ort):
    yield from _runs(ort, leak_outputs=True)


def probe_leaked_session(ort):
    yield from _runs(ort, leak_session=True)
