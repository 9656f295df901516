"""The functions that were described without a header do what their names say."""

import pytest
from cases.calls import Scope
from support import models

import ortprobe


@pytest.fixture
def scope(ort):
    with Scope(ort) as scope:
        yield scope


@pytest.fixture
def compile_options(scope):
    return scope.own(scope.api.CreateModelCompilationOptionsFromSessionOptions(scope.env(), scope.options()))


def test_a_config_gives_back_the_read_callback_and_no_other(scope):
    api, ffi, names = scope.api, scope.ffi, []

    def read(state, name, allocator, buffer, size):
        names.append(ffi.string(name))
        return ffi.NULL

    options, state = scope.options(), ffi.new("int*")
    api.SessionOptionsSetEpContextDataReadFunc(options, ffi.callback("OrtReadNamedBufferFunc", read), state)
    config = scope.own(api.SessionOptionsGetEpContextConfig(options))
    # The config has a copy, and keeps the callback alive.
    api.SessionOptionsSetEpContextDataReadFunc(options, None, None)
    function, given = api.EpContextConfigGetEpContextDataReadFunc(config)
    function(given, b"engine", ffi.NULL, ffi.NULL, ffi.NULL)
    assert (given, names) == (state, [b"engine"])
    assert api.EpContextConfigGetEpContextDataWriteFunc(config) == (ffi.NULL, ffi.NULL)


def test_the_write_callback_is_stored_in_the_compile_options(scope, compile_options):
    ffi = scope.ffi
    function, state = ffi.callback("OrtWriteNamedBufferFunc", lambda *_: ffi.NULL), ffi.new("int*")
    scope.api.ModelCompilationOptions_SetEpContextDataWriteFunc(compile_options, function, state)
    # Only a provider that compiles could ask for them. The options are about 1 kB long.
    words = ffi.cast("void**", compile_options)
    assert any((words[i], words[i + 1]) == (ffi.cast("void*", function), state) for i in range(128))


def test_the_external_initializers_buffer_is_the_callers(ort, scope, compile_options, tmp_path):
    api, size = ort.api, 64
    allocator, env = api.GetAllocatorWithDefaultOptions(), scope.env()
    model = models.save(models.matmul(size=size), tmp_path / "model.onnx")
    api.ModelCompilationOptions_SetInputModelPath(compile_options, model)
    api.ModelCompilationOptions_SetOutputModelPath(compile_options, tmp_path / "compiled.onnx")
    buffer, length = api.ModelCompilationOptions_SetOutputModelExternalInitializersBuffer(
        compile_options, "weights.bin", 0, allocator
    )
    with ort.track() as tracker:
        api.CompileModel(env, compile_options)
        assert (length[0], tracker.outstanding()) == (size * size * 4, {"allocator-block": 1})
        api.AllocatorFree(allocator, buffer[0])
    assert tracker.outstanding() == {}


def test_the_alignment(scope, compile_options):
    align = scope.api.ModelCompilationOptions_SetOutputModelExternalInitializersAlignment
    align(compile_options, 4096, 3)
    with pytest.raises(ortprobe.OrtError, match="power of two"):
        align(compile_options, 3, 4096)


def test_the_weightless_settings(scope, compile_options):
    api = scope.api
    api.ModelCompilationOptions_SetWeightlessEnabled(compile_options, True)
    api.ModelCompilationOptions_SetWeightlessMode(compile_options, api.OrtWeightlessSupport_ALL)
    with pytest.raises(ortprobe.OrtError, match=r"weightless_mode with value 3 .*_ALL \(2\)"):
        api.ModelCompilationOptions_SetWeightlessMode(compile_options, 3)


def test_the_capacity_of_a_device(scope):
    (cpu, *_) = scope.api.GetEpDevices(scope.env())
    with pytest.raises(ortprobe.OrtError, match=r"(?i)memory ?capacity"):
        scope.api.EpDevice_GetMemoryCapacity(cpu, scope.api.OrtDeviceMemoryType_DEFAULT)


def test_the_model_package_table_is_not_followed(ort):
    with ort.track() as tracker:
        assert ort.api.GetModelPackageApi()
    assert tracker.report.verdict == "inconclusive"
