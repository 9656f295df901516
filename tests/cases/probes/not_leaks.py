"""What people report as leaks, and is not."""

import itertools

from cases.calls import Scope, run


def probe_resident_memory(ort):
    with Scope(ort) as outer:
        outer.env()

        def step():
            with Scope(ort) as scope:
                scope.session("layers.onnx")

        yield step


def probe_rising_resident_memory(ort):
    kept = []
    yield lambda: kept.append(b"x" * (2 << 20))


def probe_first_session(ort):
    with Scope(ort) as scope:
        scope.session("relu.onnx")


def _shapes(ort, rows, *, pattern=True, arena=True, batch=()):
    with Scope(ort) as outer:
        options = outer.options(arena=arena)
        if not pattern:
            ort.api.DisableMemPattern(options)
        session = outer.session("sequences.onnx" if batch else "batched.onnx", options)

        def step():
            with Scope(ort) as scope:
                scope.run(session, scope.tensor(*batch, next(rows), 64))

        yield step


def probe_new_shapes(ort):
    yield from _shapes(ort, itertools.count(1), arena=False)


def probe_new_lengths(ort):
    yield from _shapes(ort, itertools.count(1), arena=False, batch=[1])


def probe_new_lengths_without_pattern(ort):
    """The batch size stays, because ORT also keeps a timing for each."""
    yield from _shapes(ort, itertools.count(1), pattern=False, arena=False, batch=[1])


def probe_repeating_shapes(ort):
    yield from _shapes(ort, itertools.cycle(range(1, 21)))


def probe_larger_inputs(ort):
    yield from _shapes(ort, itertools.cycle(2**power for power in range(4, 14)))


def probe_profiling(ort):
    with Scope(ort) as scope:
        options = scope.options()
        ort.api.EnableProfiling(options, "profile")
        session, x = scope.session("relu.onnx", options), scope.tensor(4)
        yield lambda: run(ort, session, x)
