"""The operators of fixtures/ops.c, as `NAME_faulty` and `NAME_fixed`, and libraries that come and go."""

import contextlib
import itertools
from pathlib import Path

from cases.calls import Scope, dlclose, failing, need, run

from ortprobe import OrtError

# Operators whose fault is in creating or destroying a kernel are probed with a session for each step.
PER_SESSION = {"InnerOp", "CreateError", "InferError"}
FAILING = {"ComputeError.faulty.onnx", "CreateError.faulty.onnx"}


def _outcome(model):
    if model == "InferError.faulty.onnx":  # only some builds then refuse the model
        return contextlib.suppress(OrtError)
    return failing() if model in FAILING else contextlib.nullcontext()


def _runs(model):
    def probe(ort):
        with Scope(ort) as scope:
            session, x = scope.session(model, library="./libops.so"), scope.tensor(4)

            def step():
                with _outcome(model):
                    run(ort, session, x)

            yield step

    return probe


def _sessions(model):
    def probe(ort):
        with Scope(ort) as outer:
            outer.env()
            options = outer.options(library="./libops.so")

            def step():
                with Scope(ort) as scope, _outcome(model):
                    scope.session(model, options)

            yield step

    return probe


for _path in sorted(Path().glob("*.*.onnx")):
    _operator, _twin, _ = _path.name.split(".")
    globals()[f"probe_{_operator}_{_twin}"] = (_sessions if _operator in PER_SESSION else _runs)(_path.name)


def _reloads(ort, library, outcome=contextlib.nullcontext):
    need(ort, "RegisterCustomOpsLibrary_V2")
    with Scope(ort) as outer:
        outer.env()

        def step():
            with Scope(ort) as scope, outcome():
                ort.api.RegisterCustomOpsLibrary_V2(scope.options(), f"./{library}")
            assert library not in Path("/proc/self/maps").read_text()

        yield step


def probe_reload_fixed(ort):
    yield from _reloads(ort, "libreload.so")


def probe_reload_forgetting_table(ort):
    yield from _reloads(ort, "libforget_table.so")


def probe_reload_forgetting_domain(ort):
    yield from _reloads(ort, "libforget_domain.so")


def probe_refused_registration(ort):
    yield from _reloads(ort, "librefuse.so", failing)


def _old_registration(ort, library, *, release_status=True, close=True):
    with Scope(ort) as scope:
        handle = ort.ffi.new("void**")
        status = ort.raw.RegisterCustomOpsLibrary(scope.options(), library, handle)
    if release_status:
        ort.api.ReleaseStatus(status)
    if close:
        dlclose(ort, handle[0])


def probe_refused_old_registration(ort):
    _old_registration(ort, b"./librefuse.so")


def probe_refused_old_registration_dropped(ort):
    _old_registration(ort, b"./librefuse.so", release_status=False)


def probe_library_left_loaded(ort):
    _old_registration(ort, b"./libreload.so", close=False)


def _bound_results(ort, fixed):
    """Keeps each run's output, which lies in the arena, in a binding: no handle refers to it."""
    api = ort.api
    with Scope(ort) as outer:
        session, x = outer.session("batched.onnx"), outer.tensor(16, 64)
        store, names = outer.own(api.CreateIoBinding(session)), map(str, itertools.count())

        def step():
            with Scope(ort) as scope:
                api.BindOutput(store, "y" if fixed else next(names), scope.run(session, x))

        yield step


def probe_arena_faulty(ort):
    yield from _bound_results(ort, fixed=False)


def probe_arena_fixed(ort):
    yield from _bound_results(ort, fixed=True)
