"""Saved reports: the schema, and files that are not what they should be."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reports

from ortprobe.errors import UsageError
from ortprobe.report.data import Frame, Rate, Report
from ortprobe.report.formats import html, junit, markdown, sarif, terminal, toml
from ortprobe.report.formats.source import Sources
from ortprobe.report.policy import apply_policy

SCHEMA_1 = Path(__file__).with_name("schema-1.json")
RESULTS = [*reports.mixed().results, *reports.compared().results[:2], *reports.explained().results]
SAVED = Report(RESULTS).to_json().encode()
# Most of a file is its timelines; a few points stand for the rest.
FEW_INDICES = [(), (0,), (5,), (12,)]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def load(folder, contents):
    path = folder / "saved.json"
    path.write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
    return Report.load(path)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def at(value, path):
    for key in path:
        value = value[key]
    return value


def test_a_schema_1_file_loads():
    report = Report.load(SCHEMA_1)
    (finding,) = report.findings
    assert (report.verdict, report.results[0].runtimes[0].version) == ("failed", "1.32.0")
    assert (finding.count, finding.per_iteration) == (10, Rate(1, 312))
    assert finding.stack == (Frame("libmyops.so", "RegisterCustomOps", "ops.cc", 41),)
    result = report.results[0]
    assert (finding.evidence, result.memory, result.model, result.input_shapes) == (None,) * 4


def test_every_schema_1_key_is_written_with_its_value():
    stored, written = json.loads(SCHEMA_1.read_text()), Report.load(SCHEMA_1).to_dict()
    for path in places(stored):
        if not isinstance(at(stored, path), dict | list):
            assert repr(at(written, path)) == repr(at(stored, path)), path


def test_whole_rates_are_written_as_integers():
    report = Report([reports.result("p", reports.domain_leak(per_iteration=Rate(0.2, 312.0)))])
    assert (
        json.dumps(report.to_dict()["results"][0]["findings"][0]["per_iteration"])
        == '{"count": 0.2, "bytes": 312}'
    )


@pytest.mark.parametrize(
    "report",
    [
        reports.mixed(),
        reports.compared(),
        reports.explained(),
        *map(reports.named, reports.AWKWARD_NAMES.values()),
    ],
)
def test_a_report_survives_saving(report, tmp_path):
    report.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_on_windows_reads_the_same(encoding, tmp_path):
    contents = SCHEMA_1.read_text().replace("\n", "\r\n").encode(encoding)
    assert load(tmp_path, contents) == Report.load(SCHEMA_1)


def test_unknown_keys_are_ignored(tmp_path):
    data = json.loads(SCHEMA_1.read_text())
    for path in list(places(data)):
        if isinstance(at(data, path), dict):
            at(data, path)["added_later"] = [1]
    assert load(tmp_path, data) == Report.load(SCHEMA_1)


@pytest.mark.parametrize(
    ("stored", "read"),
    [
        ("clean", "clean"),
        ("skipped", "skipped"),
        ("inconclusive", "inconclusive"),
        ("failed", "inconclusive"),
    ],
)
def test_a_stored_verdict_is_never_improved(stored, read, tmp_path):
    report = load(tmp_path, {"schema": 1, "results": [{"name": "p", "verdict": stored, "notes": ["why"]}]})
    assert report.results[0].verdict == read


def test_the_stored_verdict_of_the_whole_is_honoured(tmp_path):
    data = {"schema": 1, "verdict": "inconclusive", "results": [{"name": "p", "verdict": "clean"}]}
    assert load(tmp_path, data).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"\x08\x07\x12\x04onnx", "not an ortprobe report"),
        ([], "not an ortprobe report"),
        ({"name": "a package"}, "not an ortprobe report"),
        ({"schema": 2, "results": []}, "has schema 2, and this ortprobe reads schema 1"),
        ({"schema": 1}, "results is missing"),
        ({"schema": 1, "results": [{"name": "p", "iterations": "8"}]}, r"results\[0\].iterations should be"),
        ({"schema": 1, "results": [{"name": "p", "findings": [{"kind": "drip"}]}]}, 'not "drip"'),
        (b'{"schema": 1, "results": [{"name": "p", "seconds": NaN}]}', "out of range"),
        pytest.param(b'{"a":' * 100_000, "deeply nested", id="deep"),
        (b'{"schema": "\xff"}', "byte 12 is not UTF-8"),
    ],
)
def test_other_files_are_refused_by_name(contents, message, tmp_path):
    with pytest.raises(UsageError, match=message) as caught:
        load(tmp_path, contents)
    assert "saved.json" in caught.value.problem
    assert caught.value.remedy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@SEEDED
@given(st.integers(0, len(SAVED) - 2))
def test_a_truncated_file_is_refused(folder, length):
    with pytest.raises(UsageError, match=r"saved\.json is (empty|cut short)"):
        load(folder, SAVED[:length])


def refused_or_usable(folder, contents):
    """Whatever loads must also go through every consumer."""
    try:
        report = load(folder, contents)
    except UsageError as error:
        assert "saved.json" in error.problem
        return
    assert load(folder, report.to_json().encode()) == report
    assert apply_policy(report, baseline=report).verdict != "failed" or any(
        finding.kind == "retained" and finding.fails for finding in report.findings
    )
    lines = terminal.render(report, verbose=True, width=30, sources=Sources())
    assert lines[-1].plain.startswith((report.verdict, "no leak", "passed"))
    pages = (page.render(report, Sources()) for page in (html, markdown))
    for text in (str(report), *pages, *(other.render(report) for other in (junit, sarif, toml))):
        assert "\x1b" not in text.encode().decode()


@SEEDED
@given(st.integers(0, len(SAVED) - 1), st.integers(0, 8), st.binary(max_size=4))
def test_damaged_bytes_are_refused_or_harmless(folder, start, length, garbage):
    refused_or_usable(folder, SAVED[:start] + garbage + SAVED[start + length :])


@pytest.mark.slow
@settings(SEEDED, max_examples=250)
@given(
    st.sampled_from([path for path in places(json.loads(SAVED)) if path and path[3:4] in FEW_INDICES]),
    st.one_of(
        st.sampled_from([None, True, [], {}, [None], "", 2**63, -1]), st.integers(), st.floats(), st.text()
    ),
)
def test_damaged_values_are_refused_or_harmless(folder, path, value):
    data = json.loads(SAVED)
    at(data, path[:-1])[path[-1]] = value
    refused_or_usable(folder, data)


@settings(SEEDED, max_examples=200)
@given(
    st.sampled_from([path for path in places(reports.explained().to_dict()) if "memory" in path]),
    st.sampled_from([None, [], {}, "\x1b", 0, -1, 1e-320, 2**63, -(2**63)]),
)
def test_damaged_memory_is_refused_or_harmless(folder, path, value):
    data = reports.explained().to_dict()
    at(data, path[:-1])[path[-1]] = value
    refused_or_usable(folder, data)


def test_every_key_is_documented():
    docs = Path(__file__).parents[2] / "docs"
    manual = "".join((docs / page).read_text(encoding="utf-8") for page in ("reports.md", "memory.md"))
    by_name = (("counts",), ("input_shapes",))
    keys = {path[-1] for path in places(json.loads(SAVED)) if path and path[-2:-1] not in by_name}
    assert [key for key in keys if isinstance(key, str) and f"`{key}`" not in manual] == []


def test_a_huge_report_is_refused(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.write(b"{")
        file.truncate(3 * 10**9)
    with pytest.raises(UsageError, match="larger than the limit of 1,000 MB"):
        Report.load(tmp_path / "huge.json")
