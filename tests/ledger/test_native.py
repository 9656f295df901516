"""The tracer's own C tests, plain and under each sanitizer."""

import functools
import graphlib
import hashlib
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict

import pytest
from support import build, cache

from ortprobe.ledger.python_frames import PACKAGE_ROLES

pytestmark = pytest.mark.slow

SOURCE = build.ROOT / "ortprobe" / "native"
CASES = ["blocks", "texts", "handles", "stacks", "stubs", "full"]
SANITIZERS = [
    pytest.param(None, id="plain"),
    pytest.param("address,undefined", marks=pytest.mark.downloads),
    pytest.param("thread", marks=pytest.mark.downloads),
]


@functools.cache
def generated():
    rules, assembly = (build.ROOT / "scripts" / f"generate_{name}.py" for name in ("rules", "assembly"))
    inputs = [rules, assembly, *sorted(build.CDEFS.glob("*.*"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*inputs, *sorted(SOURCE.rglob("*.h"))]))

    def fill(folder):
        subprocess.run([sys.executable, rules, folder], check=True)
        subprocess.run([sys.executable, assembly, folder / "dotnet_assembly.c"], check=True)

    return cache.entry(f"built/rules-{digest.hexdigest()[:20]}", fill)


def sources(machine):
    shared = [path for path in sorted([*SOURCE.glob("*.c"), *SOURCE.glob("*/*.c")]) if path.name != "entry.c"]
    return [
        "tracer/unit.c",
        *shared,
        *sorted((SOURCE / "arch" / machine).glob("*.[cS]")),
        generated() / "rule_tables.c",
        generated() / "dotnet_assembly.c",
    ]


def flags():
    return [
        "-O2",
        "-Werror",
        "-D_GNU_SOURCE",
        f'-DNODE_SCRIPT="{SOURCE}/node/callers.js"',
        "-fexceptions",
        "-fno-strict-aliasing",
        "-iquote",
        SOURCE,
        f"-I{generated()}",
    ]


def run(*command, case, folder):
    limit = {"ORTPROBE_LEDGER_MB": "8"} if case == "full" else {}
    done = subprocess.run([*command, case, folder], env=os.environ | limit, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_part(sanitizer, case, tmp_path):
    extra = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []
    program = build.compile_program(sources(platform.machine()), flags=[*flags(), *extra])
    # GCC 12's sanitizers do not start under the widest address randomisation.
    run(*(["setarch", "-R"] if sanitizer else []), program, case=case, folder=tmp_path)


@pytest.mark.downloads
@pytest.mark.parametrize("case", CASES)
def test_part_on_emulated_aarch64(case, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    program = build.compile_program(sources("aarch64"), flags=flags())
    run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, case=case, folder=tmp_path)


def test_no_module_includes_itself_by_way_of_others():
    """A module is a header and its source file. The generated rule_numbers.h includes nothing."""
    includes = defaultdict(set)
    for path in SOURCE.rglob("*.[ch]"):
        module = str(path.relative_to(SOURCE).with_suffix(""))
        includes[module] |= set(re.findall(r'#include "(.*)\.h"', path.read_text())) - {module}
    assert len(list(graphlib.TopologicalSorter(includes).static_order())) > 30
    for module in (module for module in includes if module.startswith("ledger/")):
        assert {name.partition("/")[0] for name in includes[module]} <= {"base", "arch", "ledger"}, module


def test_every_prefix_that_hides_python_frames_exists():
    assert [prefix for prefix in PACKAGE_ROLES if not (build.ROOT / "ortprobe" / prefix).exists()] == []
