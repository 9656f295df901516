"""Callers' mistakes, each beside its fix. The models and libraries are in the working directory."""

from cases.calls import Scope, need, new_tensor, run


def _kernel_session_cycles(ort, model, arena):
    need(ort, "KernelContext_GetAllocator")
    with Scope(ort) as scope:
        scope.env()
        options, x = scope.options(library="./libops.so", arena=arena), scope.tensor(4)

        def step():
            with Scope(ort) as inner:
                inner.run(inner.session(model, options), x)

        yield step


def _kernel_runs(ort, model, arena):
    need(ort, "KernelContext_GetAllocator")
    with Scope(ort) as scope:
        session, x = scope.session(model, library="./libops.so", arena=arena), scope.tensor(4)
        yield lambda: run(ort, session, x)


def probe_kernel_allocator(ort):
    yield from _kernel_runs(ort, "Allocator.faulty.onnx", arena=False)


def probe_kernel_allocator_fixed(ort):
    yield from _kernel_runs(ort, "Allocator.fixed.onnx", arena=False)


def probe_pinned_arena(ort):
    yield from _kernel_session_cycles(ort, "Allocator.faulty.onnx", arena=True)


def probe_pinned_arena_fixed(ort):
    yield from _kernel_session_cycles(ort, "Allocator.fixed.onnx", arena=True)


def probe_kernel_buffer(ort):
    yield from _kernel_runs(ort, "Buffer.faulty.onnx", arena=True)


def probe_kernel_buffer_fixed(ort):
    yield from _kernel_runs(ort, "Buffer.fixed.onnx", arena=True)


def _input_name(ort, free):
    with Scope(ort) as scope:
        session, allocator = scope.session("relu.onnx"), ort.api.GetAllocatorWithDefaultOptions()
        yield lambda: free(allocator, ort.api.SessionGetInputName(session, 0, allocator))  # input_name


def probe_input_name(ort):
    yield from _input_name(ort, lambda allocator, name: None)


def probe_input_name_fixed(ort):
    yield from _input_name(ort, ort.api.AllocatorFree)


def probe_input_name_freed_directly(ort):
    yield from _input_name(ort, lambda allocator, name: allocator.Free(allocator, name))


def _bound_outputs(ort, fixed):
    api = ort.api
    with Scope(ort) as scope:
        session, allocator = scope.session("relu.onnx"), api.GetAllocatorWithDefaultOptions()
        binding = scope.own(api.CreateIoBinding(session))
        api.BindInput(binding, "x", scope.tensor(4))
        api.BindOutputToDevice(binding, "y", scope.cpu())
        api.RunWithBinding(session, scope.own(api.CreateRunOptions()), binding)

        def step():
            values, _count = api.GetBoundOutputValues(binding, allocator)  # bound_outputs
            api.ReleaseValue(values[0])
            if fixed:
                api.AllocatorFree(allocator, values)

        yield step


def probe_bound_outputs(ort):
    yield from _bound_outputs(ort, fixed=False)


def probe_bound_outputs_fixed(ort):
    yield from _bound_outputs(ort, fixed=True)


def _failed_call(ort, fixed):
    with Scope(ort) as scope:
        session, out = scope.session("relu.onnx"), ort.ffi.new("OrtTypeInfo**")

        def step():
            status = ort.raw.SessionGetInputTypeInfo(session, 99, out)  # failed_call
            assert status
            if fixed:
                ort.api.ReleaseStatus(status)

        yield step


def probe_failed_call(ort):
    yield from _failed_call(ort, fixed=False)


def probe_failed_call_fixed(ort):
    yield from _failed_call(ort, fixed=True)


def probe_run_output(ort):
    with Scope(ort) as scope:
        session, x = scope.session("relu.onnx"), scope.tensor(4)
        yield lambda: ort.api.Run(session, None, ["x"], [x], ["y"])  # run_output


def probe_run_output_fixed(ort):
    with Scope(ort) as scope:
        session, x = scope.session("relu.onnx"), scope.tensor(4)
        yield lambda: run(ort, session, x)


def probe_run_output_preallocated(ort):
    with Scope(ort) as scope:
        session, x, y = scope.session("relu.onnx"), scope.tensor(4), scope.tensor(4)
        yield lambda: ort.api.Run(session, None, ["x"], [x], ["y"], [y])


def probe_second_env(ort):
    with Scope(ort) as scope:
        scope.env()
        yield lambda: ort.api.CreateEnv(4, "again")  # second_env


def probe_second_env_fixed(ort):
    with Scope(ort) as scope:
        scope.env()
        yield lambda: ort.api.ReleaseEnv(ort.api.CreateEnv(4, "again"))


def _heavy_session(ort, fixed):
    with Scope(ort) as scope:
        env, options, x = scope.env(), scope.options(threads=2), scope.tensor(1, 256)
        ort.api.EnableProfiling(options, "profile")
        # Weights that are not repacked stay mapped for as long as the session lives.
        ort.api.AddSessionConfigEntry(options, "session.disable_prepacking", "1")

        def step():
            session = ort.api.CreateSession(env, "external.onnx", options)  # heavy_session
            run(ort, session, x)
            if fixed:
                ort.api.ReleaseSession(session)

        yield step


def probe_heavy_session(ort):
    yield from _heavy_session(ort, fixed=False)


def probe_heavy_session_fixed(ort):
    yield from _heavy_session(ort, fixed=True)


def probe_set_up(ort):
    new_tensor(ort, 4)
    yield lambda: ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())


def probe_set_up_fixed(ort):
    with Scope(ort) as scope:
        scope.tensor(4)
        yield lambda: ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())


def probe_piling_up(ort):
    with Scope(ort) as scope:
        yield lambda: scope.tensor(4)
