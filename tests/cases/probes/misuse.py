"""Misuse of the API, each beside the correct sequence."""

from cases.calls import FLOAT, Scope, new_tensor


def probe_double_release(ort):
    value = new_tensor(ort, 4)
    ort.api.ReleaseValue(value)
    ort.api.ReleaseValue(value)  # double_release


def probe_allocator_twice(ort):
    """An allocator's address is not the start of its heap block."""
    with Scope(ort) as scope:
        allocator = ort.api.CreateAllocator(scope.session("relu.onnx"), scope.cpu())
        ort.api.ReleaseAllocator(allocator)
        ort.api.ReleaseAllocator(allocator)  # allocator_twice


def probe_wrong_release(ort):
    with Scope(ort) as scope:
        info = scope.own(ort.api.GetTypeInfo(scope.tensor(4)))
        ort.raw.ReleaseTensorTypeAndShapeInfo(ort.ffi.cast("void*", info))  # wrong_release


def probe_borrowed_release(ort):
    ort.api.ReleaseAllocator(ort.api.GetAllocatorWithDefaultOptions())  # borrowed_release


def probe_borrowed_child(ort):
    with Scope(ort) as scope:
        info = scope.own(ort.api.GetTypeInfo(scope.tensor(4)))
        ort.api.ReleaseTensorTypeAndShapeInfo(ort.api.CastTypeInfoToTensorInfo(info))  # borrowed_child


def probe_use_after_release(ort):
    options = ort.api.CreateRunOptions()
    ort.api.ReleaseRunOptions(options)
    ort.api.RunOptionsGetRunLogVerbosityLevel(options)  # use_after_release


def _allocator_and_tensor(ort, fixed):
    with Scope(ort) as scope:
        session, cpu = scope.session("relu.onnx"), scope.cpu()

        def step():
            allocator = ort.api.CreateAllocator(session, cpu)
            value = ort.api.CreateTensorAsOrtValue(allocator, [4], FLOAT)
            if fixed:
                ort.api.ReleaseValue(value)
            ort.api.ReleaseAllocator(allocator)  # release_order
            if not fixed:
                ort.api.ReleaseValue(value)

        yield step


def probe_release_order(ort):
    yield from _allocator_and_tensor(ort, fixed=False)


def probe_release_order_fixed(ort):
    yield from _allocator_and_tensor(ort, fixed=True)


def probe_harmless_order(ort):
    with Scope(ort) as scope:
        domain, options = ort.api.CreateCustomOpDomain("test.ops"), scope.options()
        ort.api.AddCustomOpDomain(options, domain)
        scope.session("relu.onnx", options)
        ort.api.ReleaseCustomOpDomain(domain)


def probe_binding_released_after_its_session(ort):
    with Scope(ort) as scope:
        session = ort.api.CreateSession(scope.env(), "relu.onnx", scope.options())
        binding = ort.api.CreateIoBinding(session)
        ort.api.ReleaseSession(session)
        ort.api.ReleaseIoBinding(binding)


def probe_reused_addresses(ort):
    for _ in range(50):
        ort.api.ReleaseValue(new_tensor(ort, 4))
        ort.api.ReleaseStatus(ort.api.CreateStatus(1, "as large as a value"))
        with Scope(ort) as scope:
            ort.api.CastTypeInfoToTensorInfo(scope.own(ort.api.GetTypeInfo(scope.tensor(4))))
        ort.api.ReleaseTensorTypeAndShapeInfo(ort.api.CreateTensorTypeAndShapeInfo())
