"""A list of evidence reaches the verdict from the library and from the pytest marker."""

import subprocess
import sys

from support.processes import write_script

TESTS = """
    import ortprobe, pytest

    @pytest.mark.no_ort_leaks(fail_on=["lost", "rising"])
    def test_list(ort):
        with ortprobe.track(fail_on="lost,outstanding") as tracker:
            ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())
        tracker.report.assert_clean()

    @pytest.mark.no_ort_leaks(fail_on=["lost", "outstanding"])
    def test_leak(ort):
        ort.api.CreateRunOptions()

    @pytest.mark.no_ort_leaks(fail_on=["gone"])
    def test_mistake():
        pass
"""


def test_the_marker_and_track_take_a_list(tmp_path):
    write_script(tmp_path / "test_lists.py", TESTS)
    command = [sys.executable, "-m", "pytest", "-rp", "test_lists.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "PASSED test_lists.py::test_list" in output
    assert "leak: 1 OrtRunOptions" in output
    assert "fail_on cannot be ['gone']" in output
