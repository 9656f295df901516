"""Leaks inside published binaries, each beside a build without it. The bytes are valgrind's."""

import pytest
from cases import expect
from support import downloads

pytestmark = pytest.mark.downloads


def check(workspace, probe, *args, version):
    done = workspace.ortprobe("check", *args, "--only", probe, version=version)
    (result,) = done.results
    assert done.returncode == {"clean": 0, "failed": 1}.get(result["verdict"], 3), done.output
    return result


@pytest.mark.parametrize(("version", "size"), [("1.12.1", 328), ("1.32.0", 312)])
def test_old_extensions_leak_a_domain_at_each_registration(workspace, version, size):
    library = downloads.extensions("0.4.2")
    result = check(workspace, "custom-ops", "--custom-ops", library, version=version)
    expect.one_finding(
        result,
        kind="leak",
        resource="OrtCustomOpDomain",
        per_iteration=expect.rate(1, size),
        created_by="CreateCustomOpDomain",
        release_with="ReleaseCustomOpDomain",
        owner=library.name,
    )
    assert result["iterations"] <= expect.EXACT_ITERATIONS


@pytest.mark.parametrize("release", ["0.7.0", "0.15.2"])
def test_fixed_extensions_hold_their_domains_until_exit(workspace, release):
    library = downloads.extensions(release)
    result = check(workspace, "custom-ops", "--custom-ops", library, version="1.32.0")
    failing = [finding for finding in result["findings"] if finding["fails"]]
    assert {(finding["kind"], finding["held_until"], finding["owner"]) for finding in failing} == {
        ("growth", "exit", library.name)
    }
    domains = [finding for finding in failing if finding["resource"] == "OrtCustomOpDomain"]
    assert sum(finding["per_iteration"]["count"] for finding in domains) == 2


@pytest.mark.parametrize(("release", "status"), [("0.4.2", 1), ("0.7.0", 0), ("0.15.2", 0)])
def test_fail_on_leak_tells_the_extensions_releases_apart(workspace, release, status):
    library = downloads.extensions(release)
    done = workspace.ortprobe("check", "--custom-ops", library, "--fail-on", "leak", version="1.32.0")
    assert done.returncode == status, done.output


def assert_qgemm_leak(finding, version):
    expected = {"kind": "leak", "resource": "heap", "during": "Run", "owner": downloads.runtime(version).name}
    assert {name: finding[name] for name in expected} == expected
    assert finding["per_iteration"] == expect.rate(1, 8192)


@pytest.mark.parametrize("version", ["1.10.0", "1.12.1", "1.14.0"])
def test_qgemm_leaks_its_accumulator(workspace, version):
    result = check(workspace, "inference-no-arena", "qgemm.onnx", version=version)
    assert_qgemm_leak(expect.one_finding(result), version)
    assert result["iterations"] <= expect.EXACT_ITERATIONS


@pytest.mark.parametrize("version", ["1.15.1", "1.16.3", "1.32.0"])
def test_qgemm_is_clean_after_the_fix(workspace, version):
    expect.clean(check(workspace, "inference-no-arena", "qgemm.onnx", version=version))


def test_qgemm_is_found_from_the_model_alone(workspace):
    done = workspace.ortprobe("check", "qgemm.onnx", version="1.14.0")
    assert done.returncode == 1, done.output
    assert_qgemm_leak(expect.one_finding(done.result("inference-no-arena")), "1.14.0")
    assert {finding["owner"] for finding in done.failing} == {downloads.runtime("1.14.0").name}
    assert "8,192 B" in done.output


def test_comparing_builds_shows_where_the_qgemm_leak_ends(workspace):
    versions = ["1.12.1", "1.14.0", "1.15.1", "1.32.0"]
    libraries = [argument for version in versions for argument in ("--lib", downloads.runtime(version))]
    done = workspace.ortprobe("check", "qgemm.onnx", *libraries)
    assert done.returncode == 1, done.output
    verdicts = {version: set() for version in versions}
    for result in done.results:
        verdicts[result["runtimes"][0]["version"]].add(result["verdict"])
    assert ["failed" in verdicts[version] for version in versions] == [True, True, False, False]
    assert not any("inconclusive" in found for found in verdicts.values())
    assert any(all(version in line for version in versions) for line in done.output.splitlines())


def assert_status_lost_by_the_runtime(result, version):
    finding = expect.one_finding(
        result, kind="leak", resource="OrtStatus", owner=downloads.runtime(version).name
    )
    assert finding["per_iteration"]["count"] == 1


@pytest.mark.parametrize("version", ["1.16.3", "1.17.3", "1.20.1", "1.22.1"])
def test_a_kernels_error_status_is_lost_by_old_runtimes(workspace, version):
    assert_status_lost_by_the_runtime(check(workspace, "kernel-error-status", version=version), version)
    native = workspace.probe_alone("planted.py", "ComputeError_faulty", version=version)
    assert_status_lost_by_the_runtime(native, version)


@pytest.mark.parametrize("version", ["1.23.2", "1.32.0"])
def test_a_kernels_error_status_is_freed_by_new_runtimes(workspace, version):
    expect.clean(check(workspace, "kernel-error-status", version=version))
    expect.clean(workspace.probe_alone("planted.py", "ComputeError_faulty", version=version))


@pytest.mark.parametrize("version", ["1.17.3", "1.20.1", "1.22.1", "1.23.2", "1.32.0"])
def test_a_shape_inference_error_status_is_lost(workspace, version):
    result = check(workspace, "shape-inference-error-status", version=version)
    assert_status_lost_by_the_runtime(result, version)
    native = workspace.probe_alone("planted.py", "InferError_faulty", version=version)
    assert_status_lost_by_the_runtime(native, version)


@pytest.mark.parametrize(
    ("probe", "version"), [("kernel-error-status", "1.15.1"), ("shape-inference-error-status", "1.16.3")]
)
def test_builds_without_the_callback_skip_its_probe(workspace, probe, version):
    expect.skipped(check(workspace, probe, version=version))
