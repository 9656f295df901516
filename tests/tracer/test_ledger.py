"""The ledger's format, its limits, and its reader on damaged files."""

import os
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import build, watching

from ortprobe import UsageError
from ortprobe.measure import Ending, judge_watched
from ortprobe.tracer import LedgerFile, ledger_files, preload_environment
from ortprobe.tracer.ledger import layout

SOURCE = build.ROOT / "ortprobe" / "native"


def test_python_and_c_agree_on_the_format(tmp_path):
    prefixes = ("ENTRY_", "MODULE_", "SITE_", "TRAIT_", "HANDLE_", "STATUS_", "LOG_", "OFFSET_", "PENDING_")
    expected = {
        name: value
        for name, value in vars(layout).items()
        if name.startswith(prefixes) and isinstance(value, int) and name != "HANDLE_SIZE_BITS"
    }
    expected |= {f"offsetof(ledger_header, {name})": at for name, (_, at) in layout.HEADER.fields.items()}
    for record, dtype in (("block", layout.BLOCK), ("handle", layout.HANDLE), ("system", layout.SYSTEM)):
        expected[f"sizeof({record}_record)"] = dtype.itemsize
        fields = {name: at for name, (_, at) in dtype.fields.items() if not name.startswith("packed")}
        expected |= {f"offsetof({record}_record, {name})": at for name, at in fields.items()}
    for name, (_, at) in layout.SITE_COLUMNS.fields.items():
        in_state = name in ("ticks", "clock")
        expected[f"offsetof(site, {name})" if in_state else f"sizeof(site) + offsetof(site_key, {name})"] = at
    expected |= {
        "sizeof(ledger_header)": layout.HEADER.itemsize,
        "sizeof(site)": layout.ENTRY.size + layout.SITE_STATE.size,
        "sizeof(site_key)": layout.SITE_KEY.size,
        "BLOCK_FAMILY_SHIFT": layout.BLOCK_SIZE_BITS,
        "BLOCK_SITE_SHIFT": layout.BLOCK_SITE_SHIFT,
    }
    checks = "".join(f'_Static_assert({name} == {value}, "{name}");\n' for name, value in expected.items())
    (tmp_path / "format.c").write_text(f'#include "{SOURCE}/ledger/format.h"\n{checks}')
    done = subprocess.run(
        ["cc", "-fsyntax-only", "-iquote", SOURCE, tmp_path / "format.c"], capture_output=True, text=True
    )
    assert len(expected) > 80
    assert done.returncode == 0, done.stderr


def pile(count, *options, env=None, prefix=()):
    return watching.watch(*prefix, watching.linked("../tracer/pile.c"), count, *options, env=env)


def test_a_ledger_that_grows_loses_nothing():
    leak = watching.only_fault(pile(300_000), kind="leak", resource="OrtMemoryInfo", count=300_000)
    assert leak["bytes"] == 300_000 * leak["per_iteration"]["bytes"]


@pytest.mark.parametrize(
    "shortage",
    [{"env": {"ORTPROBE_LEDGER_MB": "8"}}, {"prefix": ("prlimit", f"--fsize={layout.LOG_END + 2**20}")}],
    ids=["stated limit", "no room"],
)
def test_a_full_ledger_is_inconclusive_and_the_program_goes_on(shortage):
    done = pile(300_000, "release", **shortage)
    assert (done.returncode, done.stdout, done.failing) == (3, "done\n", [])
    assert "ledger is full" in done.results[0]["error"]


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledger")
    program = watching.linked("../tracer/pile.c")
    subprocess.run([program, "50"], env=preload_environment(folder, [], os.environ), check=True)
    (path,) = ledger_files(folder)
    return path


def copy(ledger, target):
    subprocess.run(["cp", "--sparse=always", ledger, target], check=True)
    return target


def judged(path):
    return judge_watched(LedgerFile(path), Ending(exit_code=0))


def test_an_undamaged_ledger_is_read(ledger):
    assert [(f.resource, f.count) for f in judged(ledger).findings if f.fails] == [("OrtMemoryInfo", 50)]


@pytest.mark.parametrize(
    "size", [0, 4, 5000, layout.HEADER.itemsize + 100, layout.LOG_END, layout.LOG_END + 10]
)
def test_a_truncated_ledger_is_a_clear_error(ledger, tmp_path, size):
    path = copy(ledger, tmp_path / "cut.ledger")
    os.truncate(path, size)
    with pytest.raises(UsageError, match=r"cut\.ledger cannot be read"):
        judged(path)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_corrupt_ledger_gives_a_result_or_a_clear_error(ledger, tmp_path, data):
    path = copy(ledger, tmp_path / "bad.ledger")
    log_end = int(LedgerFile(ledger).header["log_used"]) * layout.LOG_UNIT
    regions = [(8, 64), (64, layout.HEADER.fields["threads"][1]), (log_end - 2000, log_end)]
    start, end = data.draw(st.sampled_from([*regions, (layout.LOG_END, path.stat().st_size)]))
    with open(path, "r+b") as file:
        for _ in range(data.draw(st.integers(1, 20))):
            file.seek(data.draw(st.integers(start, end - 1)))
            file.write(data.draw(st.binary(min_size=1, max_size=64)))
    try:
        assert judged(path).verdict in ("clean", "failed", "inconclusive")
    except UsageError as error:
        assert "bad.ledger cannot be read" in str(error)
