"""Every kind of bad input ends with status 2 and one short message that names the cause."""

import shutil

import numpy as np
import pytest
from support import models
from support.build import compile_library, compile_program
from support.cli import run_ortprobe
from support.processes import write_script

pytestmark = pytest.mark.slow

SCRIPTS = {
    "good.py": "def probe_good(ort): pass",
    "syntax.py": "def probe_a(ort):\n    return (\n",
    "imports.py": "import os\nimport no_such_module\ndef probe_a(ort): pass",
    "exits.py": "import sys\nsys.exit(0)",
    "aborts.py": "import os\nos.abort()",
    "none.py": "def test_a(ort): pass",
    "wrong_model.py": "def probe_a(ort):\n    with ort.session('gone.onnx'): pass",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ort):
    """Wrong files of every kind."""
    folder = tmp_path_factory.mktemp("bad")
    for name, source in SCRIPTS.items():
        write_script(folder / name, source)

    def library(name, source, flags=()):
        built = compile_library(write_script(folder / "c" / f"{name}.c", source), flags=flags)
        return shutil.copy(built, folder / f"lib{name}.so")

    entry = "void* OrtGetApiBase(void) { return 0; } void* RegisterCustomOps(void) { return 0; }"
    library("plain", "int plain;")
    library("crash", f"{entry} __attribute__((constructor)) void crash(void) {{ *(volatile int*)0 = 0; }}")
    absent = compile_library(write_script(folder / "c" / "absent.c", "int absent;"))
    library("needy", entry, [f"-L{absent.parent}", "-Wl,--no-as-needed", "-labsent"])
    image = bytearray((folder / "libcrash.so").read_bytes())
    image[18:20] = (22).to_bytes(2, "little")  # e_machine: s390
    (folder / "libforeign.so").write_bytes(image)
    (folder / "binary.py").write_bytes(image)
    with open(ort.path, "rb") as real:
        (folder / "libcut.so").write_bytes(real.read(1 << 20))
    (folder / "empty").mkdir()

    models.save(models.relu(("batch", 4)), folder / "good.onnx")
    models.save(models.matmul()[:5000], folder / "cut.onnx")
    models.save(models.custom_op(), folder / "custom.onnx")
    models.save(b"", folder / "empty.onnx")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90\n"
    (folder / "pointer.onnx").write_text(pointer)
    models.external_data(folder)
    (folder / "weights.bin").unlink()
    np.savez(folder / "shape.npz", x=np.zeros((2, 5), np.float32))
    np.savez(folder / "name.npz", other=np.zeros((2, 4), np.float32))
    (folder / "misspelt.toml").write_text('[[suppress]]\nresorce = "OrtValue"\n')

    main = write_script(folder / "c" / "main.c", "int main(void) { return 0; }")
    shutil.copy(compile_program(main, flags=["-Wl,--dynamic-linker=/no/ld.so"]), folder / "loaderless")
    (folder / "garbage").write_bytes(b"\0\1\2\3")
    (folder / "windows.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    for name in ("garbage", "windows.sh"):
        (folder / name).chmod(0o755)
    return folder


CASES = {
    "": ["no command", "check, run, watch"],
    "chekc": ["invalid choice", "chekc"],
    "check --iteration 5": ["unknown argument: --iteration"],
    "check --iterations 0": ["--iterations", "'0'"],
    "check --jobs many": ["--jobs", "'many'"],
    "check --timeout nan": ["--timeout", "'nan'"],
    "check --dim batch=-1": ["--dim", "NAME=N"],
    "check --provider-option fast": ["--provider-option", "KEY=VALUE"],
    "check --lib=": ["--lib", "empty"],
    "check --fail-on all": ["--fail-on", "all"],
    "check --only no-such-probe": ["no-such-probe"],
    "check --provider NoSuchProvider": ["NoSuchProvider"],
    "check --html gone/report.html": ["gone"],
    "check --suppress misspelt.toml": ["misspelt.toml", "resorce"],
    "check --pairs misspelt.toml": ["misspelt.toml", "[[pair]]"],
    "check --baseline good.py": ["good.py"],
    "check --lib gone.so": ["gone.so"],
    "check --lib empty": ["empty", "no ONNX Runtime library"],
    "check --lib libcut.so": ["libcut.so", "truncated"],
    "check --lib libplain.so": ["libplain.so", "OrtGetApiBase"],
    "check --lib libcrash.so": ["libcrash.so", "SIGSEGV"],
    "check --lib libneedy.so": ["libneedy.so", "libabsent.so"],
    "check --lib libforeign.so": ["libforeign.so", "built for s390"],
    "check --lib good.onnx": ["good.onnx"],
    "check gone.onnx": ["gone.onnx", "does not exist"],
    "check empty": ["empty", "folder"],
    "check empty.onnx": ["empty.onnx", "empty"],
    "check cut.onnx": ["cut.onnx"],
    "check good.onnx pointer.onnx": ["pointer.onnx", "Git LFS"],
    "check external.onnx": ["external.onnx", "weights.bin"],
    "check custom.onnx": ["custom.onnx", "--custom-ops"],
    "check --custom-ops libplain.so": ["libplain.so", "RegisterCustomOps"],
    "check --custom-ops libneedy.so": ["libneedy.so", "libabsent.so"],
    "check --custom-ops libforeign.so": ["libforeign.so", "built for s390"],
    "check --custom-ops libcut.so": ["libcut.so", "truncated"],
    "check --provider-library libplain.so": ["libplain.so"],
    "check good.onnx --inputs shape.npz": ["shape.npz", "[2, 5]"],
    "check good.onnx --inputs name.npz": ["name.npz", "other"],
    "check good.onnx --inputs good.py": ["good.py", ".npz"],
    "check good.onnx --dim btach=2": ["btach", "batch"],
    "check good.onnx --dim batch=10000000000000": ["--dim", "memory"],
    "run": ["SCRIPT"],
    "run gone.py": ["gone.py", "No such file"],
    "run empty": ["empty", "directory"],
    "run good.onnx": ["good.onnx", "ortprobe check"],
    "run binary.py": ["binary.py"],
    "run good.py syntax.py": ["syntax error in syntax.py:2"],
    "run imports.py": ["imports.py:2", "no_such_module"],
    "run exits.py": ["exits.py:2", "sys.exit(0)"],
    "run aborts.py": ["aborts.py", "SIGABRT"],
    "run none.py": ["no probes in none.py"],
    "run wrong_model.py": ["wrong_model.py:2", "gone.onnx"],
    "run good.py --only bad": ["--only bad", "good"],
    "watch": ["no command"],
    "watch --interval 0 -- true": ["--interval", "'0'"],
    "watch --junit gone/report.xml -- echo ran": ["gone"],
    "watch -- no-such-command": ["command not found: no-such-command"],
    "watch -- good.py": ["command not found", "./good.py"],
    "watch -- ./good.py": ["./good.py", "not executable"],
    "watch -- ./empty": ["./empty", "directory"],
    "watch -- ./garbage": ["./garbage", "Exec format error"],
    "watch -- ./loaderless": ["./loaderless", "loader"],
    "watch -- ./windows.sh": ["./windows.sh", "'/bin/sh\\r'"],
}


@pytest.mark.parametrize("command", CASES)
def test_bad_input(command, folder, tmp_path):
    done = run_ortprobe(*command.split(), cwd=folder, env={"TMPDIR": tmp_path})
    assert done.returncode == 2, done.output
    assert done.stderr.startswith("error: ") and len(done.stderr.splitlines()) <= 3, done.stderr
    assert [words for words in CASES[command] if words not in done.stderr] == [], done.stderr
    assert "Traceback" not in done.output and "ran\n" not in done.stdout
    assert done.report is None and list(tmp_path.iterdir()) == []


def test_control_characters_in_a_message_stay_text():
    done = run_ortprobe("run", "\x1b[2Jgone.py")
    assert done.returncode == 2 and "\\x1b[2Jgone.py" in done.stderr


def test_a_missing_valgrind_says_how_to_get_it():
    done = run_ortprobe("check", "--valgrind", env={"PATH": "/nonexistent"})
    assert done.returncode == 2 and "valgrind" in done.stderr and "install" in done.stderr
