"""What the terminal report shows, and in which order."""

import os
from dataclasses import replace

import pytest
from support import reports
from support.reports import domain_leak, heap_leak, result

from ortprobe.commands.watch import interim
from ortprobe.report.data import Counts, Finding, Frame, Report
from ortprobe.report.formats import terminal
from ortprobe.report.formats.source import Sources


def shown(report, verbose=False, width=None):
    return "\n".join(
        line.plain for line in terminal.render(report, verbose=verbose, width=width, sources=Sources())
    )


def words(report, **options):
    return [" ".join(line.split()) for line in shown(report, **options).splitlines()]


def test_each_probe_has_a_line_with_its_reason_and_the_last_line_concludes():
    lines = words(reports.mixed())
    assert lines[:5] == [
        "clean environment 8 iterations",
        "failed custom-ops leak: 10 OrtCustomOpDomain, 3,120 B (1 per iteration, 312 B)",
        "failed values double-release: OrtValue",
        "skipped run-async RunAsync needs ONNX Runtime 1.16",
        "inconclusive slow timed out after 5 s during Run; ended by SIGKILL",
    ]
    assert lines[-1].startswith("failed: 2 failing findings; 5 probes")
    assert lines[-1].endswith("ONNX Runtime 1.32.0")


@pytest.mark.parametrize(
    "detail",
    [
        "retained: 65,536 B",
        "glibc keeps freed pages",
        "#0 step at /src/main.c:12",
        "OrtCustomOpDomain 11 1 10",
    ],
)
def test_details_need_verbose(detail):
    assert detail not in "\n".join(words(reports.mixed()))
    assert detail in "\n".join(words(reports.mixed(), verbose=True))


def test_a_watched_process_shows_notes_and_growth_that_does_not_fail():
    growth = domain_leak(kind="growth", fails=False)
    text = shown(Report([result("./server", growth, pid=42, notes=["your own heap grew"])]))
    assert "./server (pid 42)" in text
    assert "\ngrowth: 10 OrtCustomOpDomain" in text
    assert "note: your own heap grew" in text


def test_findings_are_failing_first_then_largest_first_and_capped():
    findings = [heap_leak(offset=each, each=each) for each in range(1, 31)]
    lines = words(Report([result("p", heap_leak(kind="growth", fails=False), *findings)]))
    titles = [line for line in lines if line.startswith(("leak:", "growth:"))]
    assert [title.split()[1] for title in titles] == [str(8 * each) for each in range(30, 20, -1)]
    assert "and 21 more findings; -v shows more, and --json saves all" in lines


def test_a_finding_of_several_probes_is_shown_once():
    def called_from(line, **changes):
        return domain_leak(stack=(*domain_leak().stack, Frame(None, "step", "/p/probes.py", line)), **changes)

    text = shown(Report([result("a", called_from(1)), result("b", called_from(2, bytes=9000))]))
    assert text.count("created by") == 1
    assert "seen in b (the figures above), a" in text
    assert shown(Report([result("a", called_from(1), called_from(2))])).count("created by") == 2


def test_the_source_line_is_shown_where_it_can_be_trusted(tmp_path):
    for name in ("ops.cc", "notes.txt"):
        (tmp_path / name).write_bytes(b"// \x0c \xe9\r\n\tapi->Create(&domain);\r\n")
    os.mkfifo(tmp_path / "pipe.c")
    frame = Frame("libmyops.so", "f", str(tmp_path / "ops.cc"), 2)
    assert "\n    | api->Create(&domain);\n" in shown(Report([result("p", domain_leak(stack=(frame,)))]))
    assert Sources(as_of=0).line(frame) is None
    assert Sources().line(replace(frame, line=3)) is None
    for name in ("notes.txt", "pipe.c", "missing.c"):
        assert Sources().line(replace(frame, file=str(tmp_path / name))) is None


def test_builds_are_compared_oldest_first():
    assert words(reports.compared())[:4] == [
        "probe 1.12.1 1.14.0 1.15.1 1.32.0",
        "inference failed failed clean clean",
        "leak: heap during Run 8,192 B/iter 8,192 B/iter - - ends at 1.15.1",
        "session clean clean clean clean",
    ]
    assert words(reports.compared(), width=60)[3:5] == [
        "leak: heap during Run, ends at 1.15.1",
        "8,192 B/iter 8,192 B/iter - -",
    ]
    assert "1.14.0: 8,192 B/iter" in words(reports.compared(), width=30)


def test_a_build_that_was_not_looked_at_does_not_end_a_leak():
    results = [
        result("p", version="1.9.0"),
        result("p", heap_leak(), version="1.14.0"),
        result("p", version="1.15.1", error="timed out"),
        result("p", Finding("crash", None), version="1.16.3"),
    ]
    lines = words(Report(results))
    assert "leak: heap during Run - 8,192 B/iter ? ? starts at 1.14.0" in lines
    assert "p on 1.15.1: timed out" in lines


def test_two_builds_of_one_version_are_told_apart():
    results = [
        result("p", heap_leak(), path="/builds/main/lib/libonnxruntime.so"),
        result("p", path="/builds/fix/lib/libonnxruntime.so"),
    ]
    lines = words(Report(results))
    assert lines[0] == "probe 1.32.0 (main) 1.32.0 (fix)"
    assert lines[2].endswith("ends at 1.32.0 (fix)")


def test_an_interim_report_shows_the_change():
    running = result(
        "server", domain_leak(kind="growth", fails=False), pid=5, counts={"OrtValue": Counts(90, 20)}
    )
    lines = [line.plain for line in interim.lines(Report([running]), {(5, "OrtValue"): 50}, 2)]
    assert lines[0] == "ortprobe at 2.0 s: server (pid 5) holds 70 OrtValue (+20)"
    assert lines[1].startswith("  growth: 10 OrtCustomOpDomain")


def test_memory_that_grew_is_explained_and_never_called_clean():
    report = Report([reports.server(memory=reports.memory(notes=["jemalloc is in use"]))])
    assert shown(report).splitlines() == [
        "no leak  python service.py (pid 42)  ended by SIGTERM",
        "",
        "no leak, but memory grew from 170 MB to 648 MB",
        "  it is free space in the arena",
        "    it grew for input_ids [16, 384]",
        "    shrink the arena after each run",
        "  note: jemalloc is in use",
        "",
        "no leak: 1 process; ONNX Runtime 1.32.0",
    ]


@pytest.mark.parametrize(
    ("fields", "is_green"),
    [
        ({"memory": reports.flat_memory()}, True),
        ({"memory": reports.memory()}, False),
        ({"findings": [reports.kept_outputs()]}, False),
    ],
)
@pytest.mark.parametrize("versions", [["1.32.0"], ["1.20.0", "1.32.0"]], ids=["one build", "compared"])
def test_only_what_does_not_grow_is_green(fields, is_green, versions):
    report = Report([replace(result("p", version=version), **fields) for version in versions])
    lines = terminal.render(report, verbose=False, width=None, sources=Sources())
    assert any(span.style == "green" for line in lines for span in line.spans) is is_green
    assert ("clean" in shown(report)) is is_green


def test_memory_that_hardly_grew_needs_verbose():
    report = Report([reports.server(memory=reports.flat_memory())])
    assert shown(report) == shown(Report([reports.server()]))
    assert {
        "part start peak end",
        "arena-free 0 B 1 MB 1 MB",
        "resident 170 MB 171 MB 171 MB",
        "model.onnx, made at service.py:12 1 90 MB 1 MB 1 MB",
        "largest input: input_ids [16, 384] at service.py:31; 14 input shapes; up to 2 runs at once",
    } <= set(words(report, verbose=True))


def test_probes_of_one_model_share_an_answer():
    def probe(name, free, model="a.onnx", **changes):
        return result(
            name, model=model, memory=reports.memory(0, free, explanation=[f"{free} MB"], **changes)
        )

    same = [probe("inference", 100), probe("run-async", 300), result("session", memory=reports.flat_memory())]
    lines = words(Report(same))
    headlines = [line for line in lines if "grew from" in line]
    assert headlines == ["no leak, but memory grew from 170 MB to 470 MB"]
    assert "seen in run-async (the figures above), inference" in lines
    assert "3 probes (2 growing, 1 clean)" in lines[-1]
    for other in (probe("other", 100, model="b.onnx"), probe("other", 100, cause="new-shapes")):
        assert shown(Report([*same, other])).count("grew from") == 2


def test_answers_are_capped():
    report = Report([result(name, model=name, memory=reports.memory()) for name in "abcde"])
    assert shown(report).count("grew from") == 3
    assert "and 2 more about memory; -v shows more" in words(report)
    assert shown(report, verbose=True).count("grew from") == 5


def test_handles_open_at_the_end_get_a_line_each():
    report = Report([reports.server(*(reports.open_session(line, bytes=100 - line) for line in range(1, 8)))])
    assert shown(report).splitlines()[2:] == [
        "still open at the end, and neither lost nor rising:",
        *(f"  1 OrtSession at /src/server.c:{line} in main" for line in range(1, 6)),
        "  and 2 more; -v shows them",
        "",
        "clean: 1 process; ONNX Runtime 1.32.0",
    ]
    assert shown(report, verbose=True).count("OrtSession") == 7


def test_workers_share_the_line_of_an_open_handle():
    report = Report([reports.server(reports.open_session(), pid=pid) for pid in (1, 2)])
    assert "1 OrtSession at /src/server.c:12 in main (in 2 of 2 processes)" in words(report)


def test_an_open_handle_that_fails_is_shown_in_full_and_a_suppressed_one_is_not():
    failing = shown(Report([reports.server(reports.open_session(fails=True))]))
    assert "release it with ReleaseSession" in failing
    assert "still open" not in failing
    assert "OrtSession" not in shown(Report([reports.server(reports.open_session(suppressed=True))]))


@pytest.mark.parametrize("name", reports.AWKWARD_NAMES.values(), ids=reports.AWKWARD_NAMES)
@pytest.mark.parametrize("verbose", [False, True])
def test_names_stay_text(name, verbose):
    assert all(line.isprintable() for line in shown(reports.named(name), verbose).split("\n"))
