"""The page: its structure, and how a real browser shows it."""

import json
import os
import re
import shutil
import subprocess
import zlib
from html import escape, unescape
from html.parser import HTMLParser

import pytest
from support import reports

from ortprobe.model.report import Point, Report, Result
from ortprobe.render import html
from ortprobe.render.source import Sources
from ortprobe.util.text import printable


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


def test_the_page_needs_nothing_else():
    page = Page(reports.mixed())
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
    assert seen == {"stackExpands": True, "fits": True, "plots": 24, "scripts": 0}
