"""`ortprobe inspect` on core files."""

import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.cli import run_ortprobe
from support.inspecting import assert_grown, inspect, model_folder, native
from support.serving import serving
from support.watching import installed_runtime


def refused(*arguments):
    done = run_ortprobe("inspect", *arguments)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.output
    return done.stderr


@pytest.mark.downloads
def test_a_core_from_gcore_with_its_library_gone_and_cut_short(tmp_path):
    library = Path(shutil.copy(installed_runtime(), tmp_path / "libonnxruntime.so"))
    with serving(native("grown"), env={"LD_PRELOAD": str(library)}) as server:
        subprocess.run(["gcore", "-o", tmp_path / "core", str(server.pid)], check=True, capture_output=True)
    core = tmp_path / f"core.{server.pid}"
    try:
        (result,) = inspect(core, folder=tmp_path).results
        assert_grown(result["memory"])
        assert (result["name"], result["pid"]) == ("grown", server.pid)
        assert "would overwrite" in refused(core, "--html", core)

        moved = Path(f"{tmp_path}/root{library}")
        moved.parent.mkdir(parents=True)
        library.rename(moved)
        assert f"missing here or have changed: {library}" in refused(core)
        assert_grown(inspect(core, "--root", tmp_path / "root", folder=tmp_path).results[0]["memory"])
        shutil.copy("/bin/true", library)
        assert f"missing here or have changed: {library}" in refused(core)

        for size in (core.stat().st_size // 2, 100):
            os.truncate(core, size)
            assert "is cut short" in refused(core)
    finally:
        core.unlink()


@pytest.mark.slow
def test_a_core_from_the_kernel(tmp_path):
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    if (
        not pattern.startswith("core")
        or resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY
    ):
        pytest.skip("this machine's kernel writes no core into the working directory")
    for model in model_folder().iterdir():
        (tmp_path / model.name).symlink_to(model)
    program, _, *arguments = native("grown")
    with serving([program, tmp_path, *arguments]) as server:
        resource.prlimit(server.pid, resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
        server.process.send_signal(signal.SIGABRT)
        server.process.wait()
    (core,) = tmp_path.glob("core*")
    try:
        assert_grown(inspect(core, folder=tmp_path).results[0]["memory"])
    finally:
        core.unlink()
