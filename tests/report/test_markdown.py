"""Markdown, read with the parser that GitHub uses."""

import re
from xml.etree import ElementTree

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reports

from ortprobe.report.data import Frame, Report, Result
from ortprobe.report.formats import markdown, terminal
from ortprobe.report.formats.source import Sources
from ortprobe.text import paragraph, printable

NAMES = reports.AWKWARD_NAMES | reports.MARKUP_NAMES
OUR_TAGS = {"body", "h2", "h3", "p", "ul", "li", "pre", "code", "details", "summary"}
OUR_TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}
# GitHub looks for these after parsing, in all text but code: mentions, references, emoji and formulas.
AFTERWARDS = re.compile(r"[@#$]|:\w+:|GH-\d|[0-9a-f]{12}")


def parse(text):
    """Raw HTML is let through, so that it shows."""
    html = cmarkgfm.github_flavored_markdown_to_html(
        text, Options.CMARK_OPT_UNSAFE | Options.CMARK_OPT_FOOTNOTES
    )
    return ElementTree.fromstring(f"<body>{html}</body>")


def page(report):
    return parse(markdown.render(report, Sources()))


def words(element):
    return "".join(element.itertext())


def outside_code(body):
    return [text or "" for each in body.iter() for text in (each.tag != "code" and each.text, each.tail)]


def rows(body):
    return [[words(cell) for cell in row] for row in body.iterfind("table/tbody/tr")]


def test_the_verdict_comes_first_then_the_results_and_the_findings():
    body = page(reports.mixed())
    assert (body[0].tag, words(body[0])) == ("h2", "ortprobe: failed")
    assert [row[:2] for row in rows(body)] == [
        ["failed", "custom-ops"],
        ["failed", "values"],
        ["inconclusive", "slow"],
        ["clean", "environment"],
        ["skipped", "run-async"],
    ]
    assert "timed out after 5 s during Run" in rows(body)[2][2]
    assert [words(heading).partition(":")[0] for heading in body.iter("h3")] == ["double-release", "leak"]
    assert "release it with ReleaseCustomOpDomain" in [words(item) for item in body.iter("li")]
    assert "#0 RegisterCustomOps at /src/ops.cc:41" in words(body.findall("details")[1])


@pytest.mark.parametrize("report", [Report([]), Report([reports.result("p")], error="the watcher died")])
def test_an_inconclusive_run_says_so_and_why(report):
    body = page(report)
    assert words(body[0]) == "ortprobe: inconclusive"
    assert (report.error or "nothing was checked") in words(body[1])


def test_memory_has_the_terminals_words():
    report = Report([reports.server(memory=reports.memory(), running=True)])
    lines = terminal.render(report, verbose=False, width=None, sources=Sources())
    shown = words(page(report))
    assert "648 MB" in shown
    assert [line.plain for line in lines[1:-1] if line.plain.strip() not in shown] == []


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_names_stay_text(name):
    body, plain = page(reports.named(name)), page(reports.named("plain"))
    assert {each.tag for each in body.iter()} <= OUR_TAGS
    for tag in ("h2", "h3", "details", "tr", "td"):
        assert len(list(body.iter(tag))) == len(list(plain.iter(tag))), tag
    assert not any(map(AFTERWARDS.search, outside_code(body)))
    assert any(row[1].startswith(printable(name)) for row in rows(body))
    assert any(row[2] == " ".join(paragraph(name)).strip() for row in rows(body))
    assert f"leak: 1 {printable(name)}" in [words(heading) for heading in body.iter("h3")]


@settings(derandomize=True, database=None, max_examples=400)
@given(
    st.lists(st.sampled_from([*"`|\\*_~[]()<>!#@&:;.,-+=' \t\nax1", "www", " 1", "] "]), min_size=1).map(
        "".join
    ),
    st.sampled_from(["", "- ", "### "]),
)
def test_any_line_reads_back_as_it_was(text, start):
    body = parse(start + markdown.inline(text))
    assert words(body).strip() == printable(text).strip()
    assert {each.tag for each in body.iter()} <= {
        "body",
        "code",
        *{"": ["p"], "- ": ["ul", "li"]}.get(start, ["h3"]),
    }


def test_thousands_of_findings_fit_a_comment_and_are_counted():
    def leak(number):
        return reports.domain_leak(bytes=number, stack=(Frame("app", "模型" * 20, "/src/a.cc", number),) * 30)

    results = [reports.server(*map(leak, range(1, 2001)), memory=reports.memory())]
    results += [Result(f"probe-{number}", error="x" * 5000) for number in range(40)]
    text = markdown.render(Report(results, ["a note"]), Sources())
    assert 40_000 < len(text.encode()) <= markdown.MOST_BYTES < 65_536
    body = parse(text)
    assert "/src/a.cc:2000" in words(body.find("details"))
    assert f"and {2000 - len(body.findall('details')):,} more findings" in words(body)
    assert rows(body)[0][:2] == ["failed", "python service.py (pid 42)"]
    assert rows(body)[-1][1] == f"and {41 - len(rows(body)[:-1])} more"
    assert "648 MB" in words(body)
    assert "note: a note" in words(body)


def test_it_keeps_to_the_room_that_there_is():
    texts = {room: markdown.render(reports.mixed(), Sources(), room) for room in range(0, 2500, 100)}
    assert all(len(text.encode()) <= room for room, text in texts.items())
    assert texts[100] == ""
    assert "failed" in texts[200]
    assert "and 2 more findings" in texts[200]
    assert texts[2400] == markdown.render(reports.mixed(), Sources())
