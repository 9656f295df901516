"""The plain text of findings, reports and LeakError."""

import pickle

import pytest
from support import reports

from ortprobe import LeakError
from ortprobe.report import messages
from ortprobe.report.data import Finding, Frame, Rate, Report, Result


def test_a_leaked_handle_reads_the_same_everywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finding = reports.domain_leak(
        count=1,
        bytes=312,
        per_iteration=None,
        during="CreateCustomOpDomain",
        owner="example.py",
        stack=(Frame(None, "<module>", str(tmp_path / "example.py"), 5),),
    )
    report = Report([Result("track", [finding])])
    with pytest.raises(LeakError) as caught:
        report.assert_clean()
    expected = (
        "leak: 1 OrtCustomOpDomain\n"
        "  created by CreateCustomOpDomain at example.py:5\n"
        "  release it with ReleaseCustomOpDomain"
    )
    assert str(finding) == str(report) == str(caught.value) == expected
    assert str(pickle.loads(pickle.dumps(caught.value))) == expected


def test_a_stripped_place_is_followed_by_the_first_readable_line():
    assert str(reports.heap_leak()).splitlines() == [
        "leak: 65,536 B of heap in 8 blocks (8,192 B per iteration)",
        "  allocated by posix_memalign at libonnxruntime.so.1.14.0+0x7a1b2c",
        "  called from /src/main.c:20 in main",
        "  during Run, owned by libonnxruntime.so.1.14.0",
        "  libonnxruntime.so.1.14.0 should release it with free",
    ]


def test_misuse_names_both_places():
    assert str(reports.double_release(count=3)).splitlines()[:3] == [
        "double-release: OrtValue (3 times)",
        "  released again by ReleaseValue at /src/main.c:31 in finish",
        "  first released at /src/main.c:12 in step",
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kind": "growth", "held_until": "exit"}, "held until exit"),
        ({"per_iteration": Rate(0.2)}, "(0.2 per iteration)"),
        ({"resource": "mapping", "detail": "/m/weights.bin"}, "10 mappings"),
        ({"resource": "mapping", "detail": "/m/weights.bin"}, "path: /m/weights.bin"),
        ({"resource": "OrtSession", "per_iteration": None, "bytes": 91_200_000}, "10 OrtSession, 91.2 MB"),
        ({"fails": False, "suppressed": True, "suppression_reason": "theirs"}, "[suppressed: theirs]"),
        (
            {"stack": (Frame("a.so", "ns::F::operator()(int, void (*)()) const", "f.cc", 2),)},
            "in ns::F::operator()\n",
        ),
    ],
)
def test_what_is_known_is_said(changes, words):
    assert words in str(reports.domain_leak(**changes))


def test_a_crash_names_its_signal_and_call():
    report = Report([Result("p", [Finding("crash", None, during="Run")], signal=11)])
    assert str(report) == "crash: SIGSEGV during Run"


def test_a_report_says_why_it_is_not_clean():
    assert str(Report([Result("p")])) == "clean"
    assert str(Report([Result("p", error="the ledger is full")])) == "inconclusive: the ledger is full"
    assert str(Report([Result("p", skipped=True, notes=["too old"])])).splitlines() == [
        "skipped: too old",
        "inconclusive: every probe was skipped",
    ]


def test_an_assertion_message_is_capped_and_starts_with_the_largest():
    text = str(Report([Result("p", [reports.heap_leak(each=each) for each in range(1, 501)])]))
    assert text.startswith("leak: 4,000 B")
    assert text.endswith("and 490 more: see report.findings")


@pytest.mark.parametrize("name", reports.AWKWARD_NAMES.values(), ids=reports.AWKWARD_NAMES)
def test_names_stay_text(name):
    text = str(reports.named(name))
    assert all(line.isprintable() for line in text.split("\n"))
    assert name in text or not name.isprintable()


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        ("K::{lambda#1}::operator()", "K::{lambda#1}::operator()"),
        ("K::operator()(int) const", "K::operator()"),
        ("make_operator()", "make_operator"),
    ],
)
def test_a_call_operator_keeps_its_parentheses(function, shown):
    assert messages.place(Frame(None, function)) == shown


@pytest.mark.parametrize(
    "line",
    [
        "lost: nothing points to it any more",
        "rising: still rising as the work repeats",
        "outstanding: never released, and neither lost nor rising",
    ],
)
def test_the_evidence_is_one_line_before_the_fix(line):
    before = str(reports.domain_leak()).splitlines()
    after = str(reports.domain_leak(evidence=line.partition(":")[0])).splitlines()
    assert after == [*before[:-1], "  " + line, before[-1]]


def test_a_python_object_has_its_hint_for_a_fix():
    finding = reports.kept_outputs(fails=True)
    assert str(finding).splitlines() == [
        "growth: 300 output-array, 314.6 MB (1 per iteration, 1,048,576 B)",
        "  created by InferenceSession.run at service.py:31",
        "  rising: still rising as the work repeats",
        "  " + finding.hint,
    ]
    assert messages.body(finding)[-1].role == "fix"


def test_an_arena_holds_buffers():
    assert "65,536 B of arena in 8 buffers" in str(reports.heap_leak(resource="arena"))


def test_an_open_handle_names_its_release_and_one_time_memory_does_not():
    assert "release it with ReleaseSession" in str(reports.open_session())
    assert "release it" not in str(reports.heap_leak(kind="retained", fails=False))
