"""Correct sequences, which every build runs without losing a byte."""

from pathlib import Path

import numpy as np
from cases import calls
from cases.calls import FLOAT, INT64, MAP, SEQUENCE, STRING, Scope, failing, need, run


def _with_env(ort, work):
    with Scope(ort) as outer:
        env = outer.env()

        def step():
            with Scope(ort) as scope:
                work(scope, env)

        yield step


def _session_cycles(ort, model, size=64):
    return _with_env(ort, lambda scope, env: scope.run(scope.session(model), scope.tensor(1, size)))


def probe_session_from_file(ort):
    yield from _session_cycles(ort, "matmul.onnx")


def probe_session_from_memory(ort):
    yield from _session_cycles(ort, Path("matmul.onnx").read_bytes())


def probe_external_data(ort):
    yield from _session_cycles(ort, "external.onnx", size=256)


def probe_ort_format(ort):
    with Scope(ort) as scope:
        options = scope.options()
        ort.api.SetSessionGraphOptimizationLevel(options, 1)
        ort.api.SetOptimizedModelFilePath(options, f"matmul-{ort.version}.ort")
        scope.session("matmul.onnx", options)
    assert Path(f"matmul-{ort.version}.ort").read_bytes()[4:8] == b"ORTM"
    yield from _session_cycles(ort, f"matmul-{ort.version}.ort")


def probe_prepacked_weights(ort):
    api, weights = ort.api, np.ones((64, 64), np.float32)

    def work(scope, env):
        container = scope.own(api.CreatePrepackedWeightsContainer())
        shared = scope.own(api.CreateTensorWithDataAsOrtValue(scope.cpu(), weights, [64, 64], FLOAT))
        options = scope.options()
        api.AddInitializer(options, "w", shared)
        for _ in range(2):
            session = api.CreateSessionWithPrepackedWeightsContainer(env, "matmul.onnx", options, container)
            scope.run(scope.own(session), scope.tensor(1, 64))

    yield from _with_env(ort, work)


def _on_shared_allocator(scope):
    options = scope.options()
    scope.api.AddSessionConfigEntry(options, "session.use_env_allocators", "1")
    scope.run(scope.session("matmul.onnx", options), scope.tensor(1, 64))


def probe_shared_allocator(ort):
    with Scope(ort) as outer:
        ort.api.CreateAndRegisterAllocator(
            outer.env(), outer.cpu(), outer.own(ort.api.CreateArenaCfg(0, -1, -1, -1))
        )
        yield from _with_env(ort, lambda scope, env: _on_shared_allocator(scope))


def probe_registered_user_allocator(ort):
    with Scope(ort) as outer:
        info = outer.cpu(calls.DEVICE)
        allocator, env = calls.UserAllocator(ort, info), outer.env()
        ort.api.RegisterAllocator(env, allocator.pointer)
        yield from _with_env(ort, lambda scope, env: _on_shared_allocator(scope))
        ort.api.UnregisterAllocator(env, info)
    assert not allocator.blocks


def probe_failed_creation(ort):
    def work(scope, env):
        for model in ("missing.onnx", b"not a model", "OneByte.faulty.onnx"):
            with failing():
                scope.session(model)

    yield from _with_env(ort, work)


def probe_failed_run(ort):
    with Scope(ort) as scope:
        session, x, misshapen = scope.session("matmul.onnx"), scope.tensor(1, 64), scope.tensor(1, 3)
        stopped = scope.own(ort.api.CreateRunOptions())
        ort.api.RunOptionsSetTerminate(stopped)

        def step():
            for options, value, output in ((None, misshapen, "y"), (None, x, "z"), (stopped, x, "y")):
                with failing():
                    ort.api.Run(session, options, ["x"], [value], [output])

        yield step


def probe_environment_cycles(ort):
    ort.api.ReleaseEnv(ort.api.CreateEnv(calls.FATAL, "cycle"))


def probe_environment_and_session_cycles(ort):
    with Scope(ort) as scope:
        scope.run(scope.session("relu.onnx", threads=2), scope.tensor(4))


def probe_string_values(ort):
    api = ort.api
    with Scope(ort) as scope:
        value = scope.own(api.CreateTensorAsOrtValue(api.GetAllocatorWithDefaultOptions(), [2], STRING))
        api.FillStringTensor(value, ["short", "long enough to need the heap " * 4])
        api.FillStringTensorElement(value, "another one that needs the heap " * 2, 0)


def probe_sparse_values(ort):
    api, ffi = ort.api, ort.ffi
    with Scope(ort) as scope:
        value = scope.own(
            api.CreateSparseTensorAsOrtValue(api.GetAllocatorWithDefaultOptions(), [3, 3], FLOAT)
        )
        shape, data, indices = (
            ffi.new("int64_t[]", [2]),
            ffi.new("float[]", [1, 2]),
            ffi.new("int64_t[]", [0, 4]),
        )
        assert not ort.raw.FillSparseTensorCoo(value, scope.cpu(), shape, 1, data, indices, 2)
        scope.own(api.GetSparseTensorValuesTypeAndShape(value))
        scope.own(api.GetSparseTensorIndicesTypeShape(value, 0))


def probe_sequence_values(ort):
    api = ort.api
    with Scope(ort) as scope:
        sequence = scope.own(api.CreateValue([scope.tensor(4), scope.tensor(2)], SEQUENCE))
        scope.own(api.GetValue(sequence, 1, api.GetAllocatorWithDefaultOptions()))
        info = scope.own(api.GetTypeInfo(sequence))
        scope.own(api.GetSequenceElementType(api.CastTypeInfoToSequenceTypeInfo(info)))


def probe_map_values(ort):
    api = ort.api
    with Scope(ort) as scope:
        keys = scope.own(api.CreateTensorWithDataAsOrtValue(scope.cpu(), np.arange(4), [4], INT64))
        mapping = scope.own(api.CreateValue([keys, scope.tensor(4)], MAP))
        for part in (0, 1):
            scope.own(api.GetValue(mapping, part, api.GetAllocatorWithDefaultOptions()))
        info = scope.own(api.GetTypeInfo(mapping))
        scope.own(api.GetMapValueType(api.CastTypeInfoToMapTypeInfo(info)))


def probe_run_async(ort):
    with Scope(ort) as scope:
        run_async = calls.AsyncRunner(ort, scope.session("matmul.onnx", threads=2), scope.tensor(1, 64))

        def step():
            for name in ("y", "no such output"):
                value, status = run_async(name)
                assert bool(value) != bool(status)
                ort.api.ReleaseValue(value)
                ort.api.ReleaseStatus(status)

        yield step


def probe_io_binding(ort):
    api, allocator = ort.api, ort.api.GetAllocatorWithDefaultOptions()
    with Scope(ort) as outer:
        session = outer.session("matmul.onnx")

        def work(scope, env):
            binding = scope.own(api.CreateIoBinding(session))
            api.BindInput(binding, "x", scope.tensor(1, 64))
            api.BindOutputToDevice(binding, "y", scope.cpu())
            api.RunWithBinding(session, scope.own(api.CreateRunOptions()), binding)
            values, _count = api.GetBoundOutputValues(binding, allocator)
            scope.own(values[0])
            names, lengths, _count = api.GetBoundOutputNames(binding, allocator)
            for block in (values, names, lengths):
                api.AllocatorFree(allocator, block)

        yield from _with_env(ort, work)


def probe_create_op(ort):
    need(ort, "CreateOp")
    with Scope(ort) as outer:
        outer.env()
        options = outer.options(library="./libops.so")
        yield from _with_env(
            ort, lambda scope, env: run(ort, scope.session("InnerOp.fixed.onnx", options), scope.tensor(4))
        )


def probe_compile_api(ort):
    need(ort, "CompileModel")

    def work(scope, env):
        buffer, size = calls.compile_to_buffer(ort, env, "matmul.onnx")
        scope.session(bytes(ort.ffi.buffer(buffer, size)))
        ort.api.AllocatorFree(ort.api.GetAllocatorWithDefaultOptions(), buffer)

    yield from _with_env(ort, work)


def probe_model_editor(ort):
    def work(scope, env):
        model = scope.own(calls.edited_model(ort))
        scope.run(scope.own(ort.api.CreateSessionFromModel(env, model, scope.options())), scope.tensor(4))

    yield from _with_env(ort, work)
