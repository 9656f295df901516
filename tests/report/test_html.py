"""The page: its structure, and how a real browser shows it."""

import json
import os
import re
import shutil
import subprocess
import zlib
from html import escape, unescape
from html.parser import HTMLParser
from itertools import pairwise

import pytest
from support import reports

from ortprobe.report.data import Point, Report, Result
from ortprobe.report.formats import html
from ortprobe.report.formats.source import Sources
from ortprobe.report.memory import MemoryCause, Usage
from ortprobe.text import printable


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.texts = [], []
        self.source = html.render(report, Sources())
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def curves(self):
        lines = [attrs["points"] for tag, attrs in self.tags if tag == "polyline"]
        return [[tuple(map(float, point.split(","))) for point in line.split()] for line in lines]

    def layers(self):
        """Each part's upper edge, from the bottom of the stack up."""
        shapes = {attrs["class"]: attrs["points"].split() for tag, attrs in self.tags if tag == "polygon"}
        return {
            name: [tuple(map(float, point.split(","))) for point in points[: len(points) // 2]]
            for name, points in shapes.items()
        }


def test_the_page_needs_nothing_else():
    page = Page(Report(reports.mixed().results + reports.explained().results))
    assert not re.search(r"<script|url\(|@import|https?:", page.source)
    assert [attrs.get("href") or attrs["src"] for _, attrs in page.tags if {"href", "src"} & set(attrs)] == [
        "data:,"
    ]


def test_a_small_leak_on_a_large_session_is_a_visible_slope():
    page = Page(Report([Result("p", timeline=reports.timeline(each=1))]))
    handles, live, rss = ([y for _, y in curve[4:12]] for curve in page.curves())
    assert live[0] - live[-1] > 40
    assert len(set(handles)) == len(set(rss)) == 1
    assert {"warm-up", "teardown", "iterations", "zoomed; 40.01 kB at exit"} <= set(page.texts)


def test_a_long_watch_is_plotted_over_seconds_and_keeps_its_spike():
    points = [Point(index / 10, "run", 900 if index == 12_345 else 1, 0) for index in range(50_000)]
    page = Page(Report([Result("server", pid=1, timeline=points)]))
    assert "seconds" in page.texts
    assert len(page.source) < 40_000
    assert len({y for _, y in page.curves()[0]}) == 2


def test_builds_are_compared():
    assert {"1.12.1", "8,192 B/iter", "ends at 1.15.1"} <= set(Page(reports.compared()).texts)


def test_the_page_leads_with_the_answer_and_says_each_thing_once():
    page = Page(reports.explained())
    text = "".join(page.texts)
    order = [
        "no leak, but memory grew from 170 MB to 648 MB",
        "it is free space in the arena",
        "shrink the arena after each run",
        "peak 648 MB",
        "model.onnx, made at service.py:12",
        "300 output-array",
        "1 OrtSession at /src/server.c:12",
        "model.onnx, input_ids [16, 384]",
    ]
    assert [text.count(words) for words in order] == [1] * len(order)
    assert sorted(order, key=text.index) == order
    assert not [attrs for _, attrs in page.tags if "clean" in attrs.get("class", "")]
    assert "one-time" not in text


@pytest.mark.parametrize(("memory", "leads"), [(reports.memory(), True), (reports.flat_memory(), False)])
def test_a_failure_comes_before_memory_that_hardly_grew(memory, leads):
    source = Page(Report([reports.server(reports.double_release(), memory=memory)])).source
    assert (source.index("<polygon") < source.index("<article")) is leads


def test_each_result_has_one_plot_of_rss():
    results = [reports.result(name, memory=reports.memory(), timeline=reports.timeline()) for name in "ab"]
    figures = [attrs["class"] for tag, attrs in Page(Report(results)).tags if tag == "figure"]
    assert (figures.count("stacked"), figures.count("rss")) == (1, 1)


def test_the_layers_are_stacked_to_scale():
    page = Page(Report([reports.server(memory=reports.memory())]))
    tops = {name: 100 - edge[-1][1] for name, edge in page.layers().items()}
    heights = [high - low for low, high in pairwise([0, *tops.values()])]
    drawn = {name: 648e6 * height / sum(heights) for name, height in zip(tops, heights, strict=True)}
    assert drawn == pytest.approx(reports.usage(478).parts, abs=1e6)
    assert re.search(r'<tr class="most"><th><span class="swatch (.*?)"', page.source)[1] == "arena-free"


@pytest.mark.parametrize("in_timeline", [True, False])
def test_a_long_timeline_is_thinned_and_keeps_its_peak(in_timeline):
    points = [reports.usage(0, at) for at in range(20_001)]
    peak = reports.usage(478, 5000.5)
    points.insert(5001, peak if in_timeline else reports.usage(0, peak.at))
    page = Page(Report([reports.server(memory=reports.memory(timeline=points, peak=peak))]))
    assert min(page.layers()["allocator-free"], key=lambda point: point[1])[0] == 25
    assert "peak 648 MB" in page.texts
    assert len(page.source) < 120_000


@pytest.mark.parametrize(
    ("timeline", "layers"),
    [([], 0), ([reports.usage(1)], 0), ([reports.usage(1), reports.usage(478)], 8), ([Usage(0, {})] * 2, 8)],
    ids=["none", "one point", "one moment", "empty points"],
)
def test_the_parts_are_shown_whatever_the_timeline(timeline, layers):
    page = Page(Report([reports.server(memory=reports.memory(timeline=timeline))]))
    assert len(page.layers()) == layers
    assert "478 MB" in page.texts


def test_a_part_from_a_later_release_counts_as_other():
    end = Usage(648_000_000, {"other": 1_000_000, "stacks": 32_000_000})
    assert "33 MB" in Page(Report([reports.server(memory=reports.memory(end=end))])).texts


@pytest.mark.parametrize("name", reports.AWKWARD_NAMES.values(), ids=reports.AWKWARD_NAMES)
def test_names_stay_text(name):
    page = Page(reports.named(name))
    assert page.tags == Page(reports.named("plain")).tags
    assert f"path: {printable(name)}" in page.texts
    assert page.source.replace("\n", "").isprintable()


def chromium(folder, page, *flags):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "this test needs Chromium: apt-get install chromium"
    (folder / "page.html").write_text(page, encoding="utf-8")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [program, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet), *flags]
    command += [f"--user-data-dir={folder / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    url = (folder / "page.html").as_uri()
    return subprocess.run([*command, url], capture_output=True, check=True, timeout=120).stdout.decode()


def first_pixel(png):
    """No PNG filter changes the first pixel, as it has no neighbours."""
    return tuple(zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :], 4)[1:])


@pytest.mark.downloads
@pytest.mark.parametrize(("scheme", "is_light"), [(1, True), (0, False)], ids=["light", "dark"])
def test_the_page_follows_the_colour_scheme(scheme, is_light, tmp_path):
    shot = tmp_path / "shot.png"
    flags = (f"--screenshot={shot}", f"--blink-settings=preferredColorScheme={scheme}")
    chromium(tmp_path, Page(reports.mixed()).source, *flags)
    assert all(value > 220 if is_light else value < 40 for value in first_pixel(shot.read_bytes()))


INSPECT = """
function inspect(page) {
  const stack = page.querySelector("ol.stack"), hidden = !stack.checkVisibility();
  stack.parentElement.querySelector("summary").click();
  document.body.textContent = JSON.stringify({
    stackExpands: hidden && stack.checkVisibility(),
    fits: page.documentElement.scrollWidth <= page.documentElement.clientWidth,
    plots: [...page.querySelectorAll("polyline")].filter(p => p.getBoundingClientRect().width > 150).length,
    colours: new Set([...page.querySelectorAll("polygon")].filter(p => p.getBoundingClientRect().width > 150)
      .map(p => getComputedStyle(p).fill)).size,
    scripts: page.scripts.length,
    text: page.body.innerText});
}
"""


@pytest.mark.downloads
@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_works_in_a_browser(width, tmp_path):
    name = reports.AWKWARD_NAMES["html"] + "x" * 200
    page = Page(Report(reports.compared().results + reports.named(name).results)).source
    frame = (
        f'<iframe width="{width}" onload="inspect(this.contentDocument)" srcdoc="{escape(page)}"></iframe>'
    )
    dom = chromium(tmp_path, f"<script>{INSPECT}</script>{frame}", "--dump-dom")
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert name in seen.pop("text")
    assert seen == {"stackExpands": True, "fits": True, "plots": 24, "colours": 8, "scripts": 0}


def test_the_causes_are_ranked_and_their_lines_can_be_pasted():
    causes = [
        MemoryCause("weights", "load", 200, ["<b> is large"]),
        MemoryCause("larger-input", "growth", 50, ["a run"], ["paste:\n  if a < b:\n      shrink()"]),
    ]
    page = html.render(Report([reports.server(memory=reports.memory().with_causes(causes))]), Sources())
    assert page.index("&lt;b&gt; is large") < page.index("a run") and 'width="25%"' in page
    assert "<pre>if a &lt; b:\n    shrink()</pre>" in page
