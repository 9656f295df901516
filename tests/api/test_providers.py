import json

import pytest
from onnx import helper
from support import models, providers
from support.build import compile_library
from support.builds import builds, no_leaks
from support.cli import run_ortprobe, run_python

from ortprobe.api.session import providers_in_use
from ortprobe.errors import UsageError

build = builds("1.10.0", "1.14.0", "1.23.2")


@pytest.mark.parametrize("name", ["cpu", "CPU", "CPUExecutionProvider"])
def test_the_cpu_is_always_there(build, name):
    with no_leaks(build), build.session(models.relu(), provider=name) as session:
        assert session.run({"x": [-1, 0, 1, 2]})[0].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("name", ["azure", "Azure", "AzureExecutionProvider", "azureexecutionprovider"])
def test_a_provider_is_appended_by_name_however_it_is_spelt(ort, name):
    with no_leaks(ort):
        ort.session(models.relu(), provider=name, provider_options={"key": 1}).close()


@pytest.mark.parametrize("name", ["OpenVINO", "nonsense"])
def test_a_missing_provider_is_refused_with_those_that_exist(build, name):
    with no_leaks(build), pytest.raises(UsageError, match=f"no provider {name}\n.*CPUExecutionProvider"):
        build.session(models.relu(), provider=name)


def test_options_without_a_provider_are_refused(ort):
    with pytest.raises(UsageError, match="'device_id' has no provider"):
        ort.session(models.relu(), provider_options={"device_id": 0})


def test_a_library_that_is_no_plugin_is_refused_each_time(ort, tmp_path):
    (tmp_path / "other.c").write_text("int other(void) { return 0; }")
    path = compile_library(tmp_path / "other.c")
    for _ in range(2):
        with (
            no_leaks(ort),
            pytest.raises(UsageError, match=f"cannot register provider library {path}.*CreateEpFactories"),
        ):
            ort.session(models.relu(), provider_library=path)


def test_every_build_tells_where_the_nodes_went(build, tmp_path):
    path = models.save(models.matmul(), tmp_path / "m.onnx")
    with no_leaks(build):
        used = providers_in_use(build, path, {}, lambda session: session.run(session.example_inputs()))
    assert used == {"CPUExecutionProvider"}


TWO_SESSIONS = """
import json, sys, ortprobe
from support import builds, models
ort, keywords = ortprobe.load(sys.argv[1]), json.loads(sys.argv[2])
for _ in range(2):
    with builds.no_leaks(ort):
        first, second = (ort.session(models.matmul(), **keywords) for _ in range(2))
        first.close()
        print(second.run(second.example_inputs())[0].shape)
        second.close()
"""


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["openvino", "webgpu", "cuda"])
def test_sessions_of_a_real_provider_overlap_and_start_afresh(name):
    provider = getattr(providers, name)()
    keywords = {
        "provider": name.upper(),
        "provider_library": provider.library,
        "provider_options": provider.options,
    }
    output = run_python(TWO_SESSIONS, provider.runtime, json.dumps(keywords, default=str), env=provider.env)
    assert output.splitlines() == ["(1, 64)"] * 2


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["openvino", "webgpu", "cuda"])
def test_a_real_provider_that_takes_no_node_is_inconclusive(name, tmp_path):
    provider = getattr(providers, name)()
    node = helper.make_node("Normalizer", ["x"], ["y"], domain="ai.onnx.ml", norm="L2")
    values = [[models.tensor(each, [1, 4])] for each in "xy"]
    path = models.save(models.serialize([node], *values, domains=["ai.onnx.ml"]), tmp_path / "m.onnx")
    run = run_ortprobe("check", path, "--only", "inference", *provider.arguments, env=provider.env)
    assert run.returncode == 3
    assert "took no node" in run.result("inference")["error"]


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("cuda", ["--provider-option", "devise_id=0"], "devise_id"),
        ("cuda", ["--provider", "tensorrt"], "libonnxruntime_providers_tensorrt.so"),
        ("openvino", ["--provider-option", "abacus=1"], "abacus"),
        ("webgpu", ["--provider", "other"], "WebGpuExecutionProvider"),
    ],
)
def test_a_real_provider_that_cannot_start_says_why(name, arguments, cause):
    provider = getattr(providers, name)()
    run = run_ortprobe("check", "--only", "session", *provider.arguments, *arguments, env=provider.env)
    assert run.returncode == 2
    assert cause in run.output.partition("error:")[2]


@pytest.mark.downloads
def test_the_option_structs_of_old_builds_still_select_a_provider(tmp_path):
    code = """
import pathlib, sys, ortprobe
from ortprobe.api import providers, session
ort = ortprobe.load(sys.argv[1])
configure = lambda options: providers._append_struct(ort, options, "OpenVINO", {"device_type": "CPU"})
print(*session.providers_in_use(ort, pathlib.Path(sys.argv[2]), {"configure": configure}, print))
"""
    path = models.save(models.matmul(), tmp_path / "m.onnx")
    assert run_python(code, providers.openvino().runtime, path).split() == ["OpenVINOExecutionProvider"]
