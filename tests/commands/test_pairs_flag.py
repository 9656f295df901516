"""--pairs reaches the tracer in a probe's process and in a watched one."""

import sys

import pytest
from support.build import compile_library
from support.cli import run_ortprobe
from support.processes import write_script

pytestmark = pytest.mark.slow

WIDGETS = """
    int widget_create(long* widget) { static long next = 4096; *widget = ++next; return 0; }
    int widget_destroy(long widget) { return !widget; }
"""
CALLER = """
    int widget_create(long*), widget_destroy(long);
    void work(int tidy) { long widget; widget_create(&widget); if (tidy) widget_destroy(widget); }
"""
PAIRS = """
    [[pair]]
    resource = "widget_t"
    create = "widget_create"
    handle = "*arg0"
    destroy = "widget_destroy"
"""
SCRIPT = """
    import ctypes, os

    def probe_widgets(ort):
        ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())
        ctypes.CDLL(os.environ["CALLER"]).work(int(os.environ["TIDY"]))

    if __name__ == "__main__":
        from ortprobe.api.search import find_library
        from ortprobe.api.library import open_library
        for _ in range(30):
            probe_widgets(open_library(find_library(None)))
"""


def play(tmp_path, command, tidy, pairs=PAIRS):
    widgets = compile_library(write_script(tmp_path / "widgets.c", WIDGETS))
    caller = compile_library(write_script(tmp_path / "caller.c", CALLER), flags=[widgets])
    script = write_script(tmp_path / "script.py", SCRIPT)
    subject = [script] if command == "run" else ["--", sys.executable, script]
    pairs = write_script(tmp_path / "pairs.toml", pairs)
    return run_ortprobe(command, "--pairs", pairs, *subject, env={"CALLER": caller, "TIDY": tidy})


@pytest.mark.parametrize("command", ["run", "watch"])
@pytest.mark.parametrize(("tidy", "leaked"), [(0, ["widget_t"]), (1, [])])
def test_a_users_pair(tmp_path, command, tidy, leaked):
    done = play(tmp_path, command, tidy)
    assert done.report["notes"] == []
    assert [finding["resource"] for finding in done.failing] == leaked, done.output
    assert done.returncode == len(leaked)


@pytest.mark.parametrize(
    ("command", "misspelt", "status"), [("run", "widget_create", 0), ("watch", "widget_destroy", 1)]
)
def test_a_function_that_never_appears_gets_a_note(tmp_path, command, misspelt, status):
    done = play(tmp_path, command, 1, PAIRS.replace(misspelt, "wigdet"))
    (note,) = done.report["notes"]
    assert "wigdet never appeared" in note and "widget_t" in note
    assert "wigdet never appeared" in done.output and done.returncode == status
