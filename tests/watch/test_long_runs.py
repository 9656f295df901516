"""What a watch keeps current while a server runs, and what it keeps bounded."""

import fcntl
import json
import os
import re
import signal
import socket
import struct
import sys
import termios

import pyte
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import build
from support.cli import run_ortprobe
from support.processes import wait_until
from support.serving import native, serving

from ortprobe.report.alike import MOST_KEPT, AlikeResults
from ortprobe.report.data import Finding, Result
from ortprobe.report.memory import PARTS

pytestmark = pytest.mark.slow


def samples(path):
    families = text_string_to_metric_families(path.read_text() if path.exists() else "")
    found = [sample for family in families for sample in family.samples]
    assert all(sample.labels.pop("watch") == path.stem for sample in found)
    return {(sample.name, *sample.labels.values()): sample.value for sample in found}


def test_files_and_metrics_are_current_when_everything_is_killed():
    flags = ["--interval", 0.2, "--json", "r.json", "--html", "r.html", "--metrics", "m.prom"]
    with serving(native("fixed", 0), watch=flags) as server:
        for total in (20, 40):
            server.tell("drop 20")
            key = ("ortprobe_outstanding", "OrtValue")
            wait_until(lambda key=key, total=total: samples(server.folder / "m.prom").get(key) == total)
        os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()
        report = json.loads((server.folder / "r.json").read_text())
        page, metrics = (server.folder / "r.html").read_text(), samples(server.folder / "m.prom")
    (result,) = report["results"]
    assert [f["count"] for f in result["findings"] if f["kind"] == "leak"] == [40]
    assert result["running"] and "before its end" in report["notes"][0]
    assert "drop_on_request" in page
    assert (metrics["ortprobe_findings", "leak"], metrics["ortprobe_findings", "growth"]) == (1, 0)
    assert {key[1] for key in metrics if key[0] == "ortprobe_memory_bytes"} == set(PARTS)
    assert metrics["ortprobe_memory_bytes", "files"] > 1e6

    in_rules = set(re.findall(r"ortprobe_\w+", (build.ROOT / "docs" / "alerts.yml").read_text()))
    assert in_rules and in_rules <= {key[0] for key in metrics}


def test_a_file_that_cannot_be_written_is_a_warning_and_a_stream_gets_one_document(tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    flags = ["--interval", 0.1, "--metrics", folder / "m.prom", "--json", "-"]
    with serving(native("fixed", 0), watch=flags) as server:
        folder.rename(tmp_path / "away")
        wait_until(lambda: "its folder does not exist; it will try again" in server.errors)
        (tmp_path / "away").rename(folder)
        assert server.finish() == 0
        assert json.loads(server.process.stdout.read())["verdict"] == "clean"
    assert samples(folder / "m.prom")["ortprobe_processes",] == 0


def test_on_a_terminal_one_table_stays_below_the_programs_output():
    ours, theirs = os.openpty()
    rows, columns = 12, 100
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    screen = pyte.HistoryScreen(columns, rows)
    terminal = pyte.ByteStream(screen)

    def show_until(text):
        while not any(text in line for line in screen.display):
            terminal.feed(os.read(ours, 1 << 16))

    with serving(
        native("fixed", 0), watch=["--interval", 0.1], env={"TERM": "xterm"}, stderr=theirs
    ) as server:
        for step in (1, 2, 3):
            os.write(theirs, f"line {step} of the log\n".encode())
            server.tell("drop 10")
            show_until(f"leak: {10 * step} OrtValue")
        shown = [line.strip() for line in screen.display]
        assert shown[:3] == [f"line {step} of the log" for step in (1, 2, 3)]
        assert sum(line.startswith("ortprobe at") for line in shown) == 1
        assert not screen.history.top
        server.process.stdin.close()
        show_until("1 failing finding")
    assert screen.margins in (None, (0, rows - 1))
    assert not any(line.startswith("ortprobe at") for line in screen.display)
    os.close(ours)
    os.close(theirs)


def test_a_child_for_each_request_makes_one_line():
    with serving(native("fixed", 0), watch=["--json", "r.json"]) as server:
        server.tell("fork 20")
        assert server.finish() == 0
        results, shown = json.loads((server.folder / "r.json").read_text())["results"], server.errors
    assert len(results) == 21
    assert len([line for line in shown.splitlines() if "(pid " in line]) == 2  # the parent has its own
    assert "and 19 more like it" in shown and "21 processes" in shown


def test_only_many_alike_results_are_folded_and_the_worst_stands_for_them():
    ended = AlikeResults()
    for order in range(MOST_KEPT):
        ended.add(order, Result("worker", [Finding("leak", "OrtValue", 9 if order == 3 else 1)], pid=order))
    ended.add(500, Result("worker", [Finding("leak", "OrtSession")], pid=500))
    assert len(ended.by_order()) == MOST_KEPT + 1
    ended.add(501, Result("worker", [Finding("leak", "OrtValue")], pid=501))
    assert [(r.pid, r.processes) for r in ended.by_order().values()] == [(3, MOST_KEPT + 1), (500, 1)]


ACTIVATED = """
import os, socket
print("ready", int(os.environ["LISTEN_PID"] == str(os.getpid())), flush=True)
socket.socket(fileno=3).accept()[0].sendall(os.environ["ORTPROBE_WATCH"].encode())
"""
# As systemd does it. The first argument is the value for LISTEN_PID, or empty for the right one.
SYSTEMD = """
import os, sys
os.dup2(0, 3)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=sys.argv[1] or str(os.getpid()))
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.parametrize(("given", "is_its_own"), [("", 1), ("1", 0)])
def test_socket_activation_reaches_the_program(given, is_its_own):
    watch = [sys.executable, "-m", "ortprobe", "watch", "--", sys.executable, "-c", ACTIVATED]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        serving([sys.executable, "-c", SYSTEMD, given, *watch], stdin=listener) as server,
        socket.create_connection(listener.getsockname(), timeout=60) as client,
    ):
        assert server.pid == is_its_own
        assert b"ortprobe-" in client.recv(1000)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--duration 1 -- true", "--duration needs --pid"),
        ("--pid 1 -- true", "both --pid and a command"),
        ("--metrics missing/m.prom -- true", "its folder does not exist"),
    ],
)
def test_flags_that_cannot_work_are_refused(arguments, problem):
    done = run_ortprobe("watch", *arguments.split())
    assert done.returncode == 2 and problem in done.stderr
