from pathlib import Path

import pytest
from support.cli import run_ortprobe

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"
LEAKS = {
    "leak_and_fix.py": ["OrtCustomOpDomain"],
    "kernel_allocator.py": ["OrtAllocator"],
    "inference.py": [],
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_fails_only_in_its_leaky_probe(script):
    run = run_ortprobe("run", script)
    assert [finding["resource"] for finding in run.failing] == LEAKS[script.name]
    assert len(run.results) == 2
    for result in run.results:
        assert result["verdict"] == ("failed" if "leaky" in result["name"] else "clean")
