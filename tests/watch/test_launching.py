"""`ortprobe watch` as a parent process: what passes through, and how each process's ending is told."""

import fcntl
import os
import pty
import shlex
import signal
import subprocess
import sys
import termios
import time

import pytest
from support.build import compile_library, compile_program
from support.cli import run_ortprobe
from support.processes import Background, wait_until, write_script

from ortprobe.system import executables

pytestmark = pytest.mark.slow

INT, TERM = int(signal.SIGINT), int(signal.SIGTERM)


@pytest.fixture(scope="module")
def program(ort):
    return [str(compile_program("runner/program.c")), str(ort.path)]


def watch(*command, **options):
    return run_ortprobe("watch", "--", *command, **options)


def summary(results):
    return [(result["verdict"], result["exit_code"], result["signal"]) for result in results]


def test_arguments_and_streams_pass_through_and_the_report_goes_to_stderr():
    arguments = ["", "a b", "--json", "--", "$HOME", "*", "é", "-h"]
    done = watch("sh", "-c", 'printf "[%s]" "$@"; cat; echo oops >&2', "sh", *arguments, input="in\n")
    assert done.stdout == "".join(f"[{argument}]" for argument in arguments) + "in\n"
    assert done.stderr.startswith("oops\n") and "never used ONNX Runtime" in done.stderr
    assert done.returncode == 3


def test_the_double_dash_is_optional(program):
    assert run_ortprobe("watch", *program, "use").returncode == 0


def test_the_program_has_the_inherited_descriptors_and_no_others(tmp_path):
    with open(tmp_path / "extra", "w") as extra:
        command = ["ls", "/proc/self/fd"]
        bare = subprocess.run(command, pass_fds=[extra.fileno()], input="", capture_output=True, text=True)
        with Background(tmp_path, "watch", "--", *command, pass_fds=[extra.fileno()]) as run:
            run.finish()
        assert run.stdout == bare.stdout and str(extra.fileno()) in run.stdout.split()


def test_ignored_and_blocked_signals_are_inherited(tmp_path):
    def prepare():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    command = ["grep", "^Sig[BI]", "/proc/self/status"]
    bare = subprocess.run(command, preexec_fn=prepare, capture_output=True, text=True)
    with Background(tmp_path, "watch", "--", *command, preexec_fn=prepare) as run:
        assert run.finish() == 3
    assert run.stdout == bare.stdout != ""


def test_the_environment_gains_only_what_the_tracer_needs(tmp_path):
    preloaded = compile_library(write_script(tmp_path / "other.c", "int other;"))
    given = {"LD_PRELOAD": preloaded, "LANG": "C", "LC_ALL": None, "LC_CTYPE": None}
    done = watch("env", "-0", env={**given, "ORT_DISABLE_TELEMETRY": None})
    seen = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])
    assert str(preloaded) in seen["LD_PRELOAD"].replace(" ", ":").split(":")
    assert seen["ORT_DISABLE_TELEMETRY"] == "1" and "LC_CTYPE" not in seen
    added = set(seen) - set(os.environ) - set(given)
    assert [name for name in added if not name.startswith(("ORTPROBE_", "ASAN_"))] == []


@pytest.mark.parametrize(
    ("steps", "status", "results"),
    [
        ("use", 0, [("clean", 0, None)]),
        ("leak", 1, [("failed", 0, None)]),
        ("", 3, [("inconclusive", 0, None)]),
        ("use exit 5", 3, [("inconclusive", 5, None)]),
        ("use raise 9", 3, [("inconclusive", None, 9)]),
        ("use raise 11", 1, [("failed", None, 11)]),
        ("use workers 5", 0, [("clean", 0, None)]),
        ("use child leak", 1, [("clean", 0, None), ("failed", None, None)]),
        ("nobody child leak", 1, [("failed", None, None)]),
        ("orphan sleep 100 use exit 4", 3, [("inconclusive", 4, None)]),
    ],
)
def test_endings(program, steps, status, results):
    done = watch(*program, *steps.split())
    assert (done.returncode, summary(done.results)) == (status, results), done.stderr


def test_a_program_that_only_loads_the_runtime_never_used_it(program):
    (result,) = watch(*program, "exit", 4).results
    assert (
        result["error"]
        == "the program never used ONNX Runtime, although it loaded it; it exited with status 4"
    )


def test_the_ending_belongs_to_the_last_program_of_a_process(program):
    results = watch(*program, "use", "exec", *program, "use", "exit", 6).results
    assert [result["exit_code"] for result in results] == [None, 6]
    assert results[0]["pid"] == results[1]["pid"]


def test_a_shell_gives_one_result_for_each_user_of_the_runtime(program):
    done = watch("sh", "-c", f"{shlex.join(program)} use; /bin/true; {shlex.join(program)} leak; true")
    assert [result["verdict"] for result in done.results] == ["clean", "failed"]
    assert done.results[0]["pid"] != done.results[1]["pid"]


def test_a_shell_that_fails_is_not_hidden_by_a_clean_child(program):
    done = watch("sh", "-c", f"{shlex.join(program)} use; exit 2")
    assert summary(done.results) == [("inconclusive", 2, None), ("clean", None, None)]
    assert done.returncode == 3


def test_a_script_without_an_interpreter_line_runs_as_a_shell_would_run_it(tmp_path, program):
    script = write_script(tmp_path / "script", f'{shlex.join(program)} "$1"')
    script.chmod(0o755)
    assert watch(script, "leak").returncode == 1


def test_a_daemon_is_judged_as_running_and_left_alive(tmp_path, program):
    with Background(tmp_path, "watch", "--", *program, "orphan", "detach", "use", "sleep", 600_000) as run:
        assert run.finish() == 3
        (result,) = run.results
        assert "still running" in result["error"]
        assert [process.pid for process in run.leftovers()] == [result["pid"]]


def test_ledgers_of_ended_processes_are_deleted_while_the_program_runs(tmp_path, program):
    command = f'for i in 1 2 3 4; do {shlex.join(program)} use; done; exec {shlex.join(program)} "$@"'
    with Background(
        tmp_path, "watch", "--", "sh", "-c", command, "sh", "workers", 40, "ready", "read"
    ) as run:
        run.expect("ready")
        wait_until(lambda: len(list(run.temporary.rglob("*.ledger"))) <= 2)
        assert run.finish() == 0
        assert len(run.results) == 4 and run.leftovers() == []


def test_interval_reports_while_the_program_runs_and_the_timeline_follows(tmp_path, program):
    with Background(tmp_path, "watch", "--interval", 0.1, "--", *program, "leak", "read", "leak") as run:
        wait_until(lambda: "OrtSessionOptions" in run.process.stderr.readline())
        assert run.finish() == 1
    timeline = run.results[0]["timeline"]
    assert any(point["phase"] == "run" and point["handles"] == 1 and point["rss"] for point in timeline)
    assert (timeline[-1]["phase"], timeline[-1]["handles"]) == ("exit", 2)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("prelude", [[], ["group"]], ids=["same group", "own group"])
def test_each_signal_reaches_the_program_once(tmp_path, program, send, prelude):
    names = ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGWINCH", "SIGUSR1", "SIGTERM"]
    threaded = {"OPENBLAS_NUM_THREADS": 2}  # no thread of ortprobe's may take a signal for itself
    with Background(tmp_path, "watch", "--", *program, *prelude, "use", "serve", INT, env=threaded) as run:
        run.expect("ready")
        for number in (*map(signal.Signals.__getitem__, names), signal.SIGRTMIN + 1, INT):
            send(run.pid, number)
            assert run.expect("got") == number
        assert run.finish() == 0
        assert run.stdout == "" and run.leftovers() == []


def test_a_signal_for_ortprobe_is_passed_on_after_the_same_one_for_the_group(tmp_path, program):
    with Background(tmp_path, "watch", "--", *program, "use", "serve", TERM) as run:
        run.expect("ready")
        witnesses = set(run.processes())
        os.killpg(run.pid, signal.SIGUSR1)
        assert run.expect("got") == signal.SIGUSR1
        wait_until(lambda: witnesses - set(run.processes()))
        time.sleep(0.1)
        for number in (signal.SIGUSR1, TERM):
            os.kill(run.pid, number)
            assert run.expect("got") == number
        assert run.finish() == 0


def test_stopping_and_continuing_the_group_invents_no_signal(tmp_path, program):
    with Background(tmp_path, "watch", "--", *program, "use", "serve", TERM) as run:
        run.expect("ready")
        for _ in range(3):
            os.kill(run.pid, signal.SIGUSR1)
            assert run.expect("got") == signal.SIGUSR1
            os.killpg(run.pid, signal.SIGSTOP)
            time.sleep(0.3)
            os.killpg(run.pid, signal.SIGCONT)
        os.kill(run.pid, TERM)
        assert (run.finish(), run.stdout) == (0, f"got {TERM}\n")


def test_a_signal_from_the_program_does_not_come_back(tmp_path, program):
    assert watch(*program, "use", "notify", "sleep", 300).returncode == 0


@pytest.mark.parametrize("env", [{}, {"PATH": "/nonexistent"}], ids=["witness", "no witness"])
def test_a_terminals_ctrl_c_reaches_the_program_once(tmp_path, program, env):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    keyboard, terminal = pty.openpty()
    command = [*program, "use", "read", "serve", INT]
    with Background(tmp_path, "watch", "--", *command, stdin=terminal, preexec_fn=prepare, env=env) as run:
        os.write(keyboard, b"\n")  # the program can read the terminal, so it is in the foreground
        run.expect("ready")
        os.write(keyboard, b"\x03")
        assert (run.finish(), run.stdout) == (0, f"got {INT}\n")
    os.close(keyboard)
    os.close(terminal)


def test_sigint_for_ortprobe_alone_stops_a_server_behind_a_shell(tmp_path, program):
    with Background(tmp_path, "watch", "--", "sh", "-c", f"{shlex.join(program)} leak serve {INT}; :") as run:
        run.expect("ready")
        os.kill(run.pid, INT)
        assert (run.finish(), run.stdout) == (1, f"got {INT}\n")
        assert run.leftovers() == []


def test_ctrl_c_reports_on_a_program_that_dies_of_it(tmp_path, program):
    with Background(tmp_path, "watch", "--", *program, "use", "ready", "sleep", 600_000) as run:
        run.expect("ready")
        os.killpg(run.pid, INT)
        assert run.finish() == 0
        assert summary(run.results) == [("clean", None, INT)] and "Traceback" not in run.stderr
        assert run.leftovers() == []


@pytest.mark.parametrize(("grace", "presses", "reason"), [(0.2, 1, "0.2 s after"), (600, 2, "second time")])
def test_a_program_that_ignores_ctrl_c_is_killed(tmp_path, program, grace, presses, reason):
    with Background(tmp_path, "watch", "--grace", grace, "--", *program, "use", "serve", TERM) as run:
        run.expect("ready")
        for _ in range(presses):
            os.kill(run.pid, INT)
            run.process.stdout.readline()
            time.sleep(0.3)
        assert run.finish() == 3
        assert summary(run.results) == [("inconclusive", None, signal.SIGKILL)]
        assert any(reason in note for note in run.results[0]["notes"])
        assert run.leftovers() == []


def test_killing_ortprobe_ends_the_program_and_leaves_nothing(tmp_path, program):
    with Background(tmp_path, "watch", "--", *program, "use", "serve", TERM) as run:
        run.expect("ready")
        os.kill(run.pid, signal.SIGKILL)
        wait_until(lambda: not run.leftovers())


@pytest.fixture
def hello(tmp_path):
    return write_script(tmp_path / "hello.c", '#include <stdio.h>\nint main(void) { return !puts("hello"); }')


def test_a_static_program_runs_and_is_inconclusive(hello):
    done = watch(compile_program(hello, flags=["-static"]))
    assert (done.returncode, done.stdout) == (3, "hello\n")
    assert "is statically linked" in done.results[0]["error"]


def test_a_script_is_judged_by_its_interpreter(tmp_path, hello):
    static = compile_program(hello, flags=["-static"])
    script = write_script(tmp_path / "script", f"#! {static} -x\n")
    script.chmod(0o755)
    assert executables.find(str(script)).obstacle.startswith(f"{static} is statically linked")


def test_a_program_for_another_architecture_is_inconclusive(tmp_path, hello):
    image = bytearray(compile_program(hello).read_bytes())
    image[18:20] = (22).to_bytes(2, "little")  # e_machine: s390
    foreign = tmp_path / "foreign"
    foreign.write_bytes(image)
    foreign.chmod(0o755)
    done = watch(foreign)
    assert done.returncode == 3 and "another architecture" in done.results[0]["error"]


@pytest.mark.parametrize(
    ("mode", "identity", "word"), [(0o4755, "getuid", "setuid"), (0o2755, "getgid", "setgid")]
)
def test_a_program_that_changes_identity_cannot_be_hooked(tmp_path, hello, monkeypatch, mode, identity, word):
    copy = tmp_path / "privileged"
    copy.write_bytes(compile_program(hello).read_bytes())
    copy.chmod(mode)
    assert executables.find(str(copy)).obstacle is None  # for its owner, nothing changes
    other = getattr(os, identity)() + 1
    monkeypatch.setattr(os, identity, lambda: other)
    assert f"is {word}" in executables.find(str(copy)).obstacle


def test_python_itself_has_no_obstacle():
    assert executables.find(sys.executable) == executables.Executable(sys.executable)
