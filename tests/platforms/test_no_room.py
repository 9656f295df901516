"""A full temporary folder, or a limit on file sizes, gives a true message and the next step."""

import subprocess
import sys

import pytest
from support import models
from support.processes import write_script
from support.watching import linked

ORTPROBE = [sys.executable, "-m", "ortprobe"]
MAKE_ROOM = "make room there, or set TMPDIR"
# For a mount namespace of its own.
ON_TMPFS = 'mount -t tmpfs -o "$1" tmpfs "$TMPDIR" && shift && exec "$@"'
# Python would otherwise fall back on another folder.
ONLY_TMPDIR = "import os, tempfile; tempfile.tempdir = os.environ['TMPDIR']\n"
FILL = """
    import contextlib, os

    def fill():
        with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/filler", "ab", 0) as file:
            while True:
                file.write(bytes(1 << 16))
"""


def said(command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    output = " ".join((done.stdout + done.stderr).split())
    assert "Traceback" not in output and "bug" not in output, output
    return done.returncode, output


def limited(blocks, *arguments, cwd):
    return said(["bash", "-c", f'ulimit -f {blocks} && exec "$@"', "bash", *ORTPROBE, *arguments], cwd)


@pytest.fixture
def on_tmpfs(tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")

    def run(options, *command):
        folder = tmp_path / "small"
        folder.mkdir(exist_ok=True)
        mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_TMPFS, "sh", options]
        return said(["env", f"TMPDIR={folder}", *mounted, *command], tmp_path)

    return run


def arguments(command, twin="fixed"):
    watched = ["watch", "--", linked("client_heap.c"), "buffer", twin]
    return watched if command == "watch" else ["check", "--only", "inference"]


def test_an_ample_limit_on_file_sizes_changes_nothing(tmp_path):
    assert limited(20000, *arguments("watch", "faulty"), cwd=tmp_path)[0] == 1
    assert limited(20000, *arguments("watch"), cwd=tmp_path)[0] == 0
    assert limited(20000, *arguments("check"), cwd=tmp_path)[0] == 0


@pytest.mark.downloads
@pytest.mark.parametrize("blocks", [1, 1000])
@pytest.mark.parametrize("command", ["check", "watch"])
def test_a_tight_limit_on_file_sizes(tmp_path, command, blocks):
    status, output = limited(blocks, *arguments(command), cwd=tmp_path)
    assert status in (2, 3) and "File too large" in output and "ulimit -f" in output, output


@pytest.mark.downloads
@pytest.mark.parametrize("options", ["size=8k", "size=200k", "size=600k", "nr_inodes=3", "nr_inodes=6"])
@pytest.mark.parametrize("command", ["check", "watch"])
def test_too_little_room_from_the_start(on_tmpfs, command, options):
    status, output = on_tmpfs(options, *ORTPROBE, *arguments(command))
    assert status in (2, 3) and "No space left on device" in output and MAKE_ROOM in output, output


@pytest.mark.downloads
def test_it_fills_up_during_a_probe_and_the_other_results_are_kept(on_tmpfs, tmp_path):
    probes = """
    def probe_leaky(ort):
        ort.api.CreateRunOptions()

    def probe_filling(ort):
        fill()
        ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())
    """
    script = write_script(tmp_path / "script.py", FILL + probes)
    status, output = on_tmpfs("size=32m", *ORTPROBE, "run", "--jobs", "1", script)
    assert status == 1 and "ReleaseRunOptions" in output, output
    assert "inconclusive filling" in output and f"No space left on device); {MAKE_ROOM}" in output, output


@pytest.mark.downloads
def test_it_fills_up_under_a_watched_program_which_goes_on(on_tmpfs, tmp_path):
    work = """
    from ortprobe.api.search import find_library
    from ortprobe.api.library import open_library
    api = open_library(find_library()).api
    api.ReleaseRunOptions(api.CreateRunOptions())
    fill()
    for options in [api.CreateRunOptions() for _ in range(20_000)]:
        api.ReleaseRunOptions(options)
    print("the end")
    """
    script = write_script(tmp_path / "script.py", FILL + work)
    status, output = on_tmpfs("size=32m", *ORTPROBE, "watch", "--", sys.executable, script)
    assert status == 3 and "the end" in output and MAKE_ROOM in output, output


@pytest.mark.downloads
def test_the_library_needs_room_only_for_cdef(on_tmpfs, tmp_path):
    work = """
    import ortprobe
    fill()
    ort = ortprobe.load()
    print(ort.probe(ort.api.CreateRunOptions).verdict)
    try:
        ort.ffi.cdef("int rand(void);")
    except ortprobe.UsageError as error:
        print(error)
    """
    script = write_script(tmp_path / "script.py", FILL + "    " + ONLY_TMPDIR + work)
    status, output = on_tmpfs("size=8k", sys.executable, script)
    assert status == 0 and output.startswith("failed") and MAKE_ROOM in output, output


@pytest.mark.downloads
def test_tune_needs_no_room(on_tmpfs, tmp_path):
    models.save(models.matmul(), tmp_path / "model.onnx")
    code = ONLY_TMPDIR + "from ortprobe.commands import main; raise SystemExit(main(['tune', 'model.onnx']))"
    status, output = on_tmpfs("nr_inodes=1", sys.executable, "-c", code)
    assert status == 0, output
