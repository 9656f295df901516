"""Sandboxes and containers: no pagemap, as in gVisor, and no right to read a worker."""

import mmap
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from support.cli import run_ortprobe
from support.watching import explanation, linked, model_folder, only_fault

from ortprobe.system import linux, permission, process
from ortprobe.system.process import PAGE, ProcessMemory

HIDE_PAGEMAP = """
import sys

def hide(event, arguments):
    if event == "open" and str(arguments[0]).endswith("/pagemap"):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])

sys.addaudithook(hide)
"""
WORKER = """
import os, signal, onnxruntime
model = open("matmul.onnx", "rb").read()
if os.fork() == 0:
    os.setgid(65534), os.setuid(65534)
    session = onnxruntime.InferenceSession(model)
    os.kill(os.getpid(), signal.SIGTERM)
os.wait()
"""


@pytest.fixture
def without_pagemap(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE_PAGEMAP)
    with model_folder() as folder:
        yield lambda *arguments: run_ortprobe(*arguments, env={"PYTHONPATH": tmp_path}, cwd=folder)


@pytest.mark.slow
def test_check_without_pagemap(without_pagemap):
    done = without_pagemap("check", "matmul.onnx", "--only", "inference")
    assert (done.returncode, done.report["verdict"]) == (0, "clean"), done.output
    assert done.results[0]["memory"] and "not scanned" not in explanation(done.results[0])


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["clean-up", "term"])
def test_watch_without_pagemap(without_pagemap, ending):
    only_fault(
        without_pagemap("watch", "--", linked("evidence.c"), "late", "faulty", ending),
        evidence="lost",
        count=200,
    )


@pytest.fixture
def own_memory(monkeypatch):
    real = os.open

    def refuse_pagemap(path, *arguments):
        return real(f"{path}-hidden" if path.endswith("/pagemap") else path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse_pagemap)
        memory = ProcessMemory(os.getpid())
    with closing(memory):
        yield memory


def sparse(size, written):
    """A mapping of its own, of which only these bytes are in use; and its address."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    pages.madvise(mmap.MADV_DONTFORK)
    pages.madvise(mmap.MADV_RANDOM)
    for offset, value in written.items():
        pages[offset] = value
    return pages, np.frombuffer(pages, np.uint8).ctypes.data


def test_without_pagemap_all_that_was_written_is_read(own_memory):
    pages, start = sparse(size := 64 << 20, {0: 1, 20 << 20: 1})
    ((first, end),) = own_memory.written(lambda mapping: mapping.start == start)
    assert first <= start and start + (20 << 20) < end <= start + size
    assert own_memory.resident_bytes(start, start + size) == 2 * PAGE
    del pages


def test_without_pagemap_an_unused_mapping_is_not_read(own_memory):
    pages, start = sparse(64 << 20, {})
    assert not list(own_memory.written(lambda mapping: mapping.start == start))
    del pages


def test_without_pagemap_a_mapping_that_is_too_sparse_is_refused(own_memory, monkeypatch):
    monkeypatch.setattr(process, "_MOST_READ_IN_VAIN", 4 << 20)
    pages, start = sparse(64 << 20, {30 << 20: 1})
    with pytest.raises(OSError, match=r"no /proc/PID/pagemap .* 67\.1 MB"):
        list(own_memory.written(lambda mapping: mapping.start == start))
    del pages


def test_descendants_are_found_where_the_kernel_lists_no_children(monkeypatch):
    command = ["sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        below = int(shell.stdout.readline())
        monkeypatch.setattr(os.path, "exists", lambda path: False)
        assert {shell.pid, below} <= set(linux.descendants(os.getpid()))
        assert not {shell.pid, below} & set(linux.descendants(os.getpid(), without=shell.pid))


@pytest.mark.parametrize(
    ("scope", "as_ancestor", "is_named"),
    [(0, False, False), (1, False, True), (1, True, False), (2, True, True)],
)
def test_yama_is_named_only_where_it_forbids(tmp_path, monkeypatch, scope, as_ancestor, is_named):
    (tmp_path / "scope").write_text(f"{scope}\n")
    monkeypatch.setattr(permission, "_YAMA", tmp_path / "scope")
    monkeypatch.setattr(permission, "_capabilities", lambda task, field: 0)
    assert ("ptrace_scope" in permission.obstacle(os.getpid(), as_ancestor=as_ancestor).cause) == is_named


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_a_worker_that_drops_root_in_a_default_container():
    container = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    with model_folder() as folder:
        command = [*container, sys.executable, "-m", "ortprobe", "watch", "--", sys.executable, "-c", WORKER]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    said = " ".join(done.stderr.split())
    assert done.returncode == 3, said
    assert "another user (nobody)" in said and "--cap-add SYS_PTRACE" in said, said
    assert "ptrace_scope" not in said and "out-of-memory" not in said
