"""Output files are replaced whole, and special files are left as they are."""

import errno
import os
import stat

import pytest

from ortprobe.errors import UsageError
from ortprobe.system.files import check_writable, write_file


def test_a_reader_of_the_old_file_keeps_it_whole(tmp_path):
    path = tmp_path / "r.json"
    path.write_text("old")
    path.chmod(0o640)
    with path.open() as reader:
        write_file(path, "new")
        assert reader.read() == "old"
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o640)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_loses_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "r.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match=r"r\.json: the disk is full"):
        write_file(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_symbolic_link_stays_one(tmp_path):
    link = tmp_path / "latest.json"
    link.symlink_to("first.json")
    for text in ("created", "replaced"):
        write_file(link, text)
        assert link.is_symlink()
        assert (tmp_path / "first.json").read_text() == text


def test_a_fifo_is_written_in_place_and_not_opened_by_the_check(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    check_writable(fifo)
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    write_file(fifo, "text")
    assert os.read(reader, 10) == b"text"
    assert fifo.is_fifo()
    os.close(reader)


def test_a_descriptor_is_appended_to(tmp_path):
    log = tmp_path / "log"
    log.write_text("before ")
    with log.open("a") as stream:
        write_file(f"/dev/fd/{stream.fileno()}", "after")
    assert log.read_text() == "before after"
    with log.open() as stream, pytest.raises(UsageError, match="Permission denied"):
        check_writable(f"/dev/fd/{stream.fileno()}")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing/r.json", "folder does not exist"), (".", "names a folder"), ("new/", "names a folder")],
)
def test_an_unwritable_path_is_refused(name, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        check_writable(f"{tmp_path}/{name}")
    check_writable(tmp_path / "fine.json")
    assert list(tmp_path.iterdir()) == []
