"""What others put into the folder beside an `--interval` report leads to no other file."""

import os
from pathlib import Path

import pytest

from ortprobe.ledger import layout, run_folder
from ortprobe.ledger.runs import copied_runs


def test_only_the_files_of_runs_are_removed(tmp_path):
    folder = tmp_path / "r.json.runs"
    with run_folder.keeping_runs(str(tmp_path / "r.json"), tmp_path, None):
        (folder / "1.ledger-runs").touch()
        (folder / "2.ledger-runs").mkdir()
        (folder / "2.ledger-runs" / "theirs").touch()
    assert sorted(path.name for path in folder.rglob("*")) == ["2.ledger-runs", "theirs"]


def test_a_link_in_place_of_the_new_folder_is_not_followed(tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir(0o700)
    monkeypatch.setattr(Path, "mkdir", lambda folder: folder.symlink_to(other))
    with pytest.raises(OSError), run_folder.keeping_runs(str(tmp_path / "r.json"), tmp_path, None):
        pass
    assert (other.stat().st_mode & 0o7777, list(other.iterdir())) == (0o700, [])


def test_links_and_pipes_are_not_read(tmp_path):
    (tmp_path / "other").write_bytes(bytes(layout.MOST_RUNS * layout.RUN_COPY.itemsize))
    (tmp_path / "1.ledger-runs").symlink_to("other")
    os.mkfifo(tmp_path / "limit")
    assert (run_folder.was_left(tmp_path), list(copied_runs(tmp_path / "other"))) == (False, [])
    with pytest.raises(OSError):
        list(copied_runs(tmp_path / "1.ledger-runs"))
