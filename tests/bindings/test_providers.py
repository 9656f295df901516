import pytest
from support import models
from support.build import compile_library
from support.builds import builds, no_leaks

from ortprobe.bindings.placement import providers_in_use
from ortprobe.model.errors import UsageError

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
