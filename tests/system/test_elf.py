"""The ELF reader's general parts, against pyelftools."""

import sys

import pytest
from elftools.elf.elffile import ELFFile

from ortprobe.system import elf


def test_notes_and_addresses_agree_with_pyelftools():
    ours = elf.Elf(sys.executable)
    with open(sys.executable, "rb") as file:
        theirs = ELFFile(file)
        notes = [note for segment in theirs.iter_segments("PT_NOTE") for note in segment.iter_notes()]
        assert notes
        assert [(note.owner.decode(), note.data) for note in ours.notes()] == [
            (note["n_name"], note["n_descdata"]) for note in notes
        ]
        text = theirs.get_section_by_name(".text")
        assert ours.read_at(text["sh_addr"], text["sh_size"]) == ours.contents(".text") == text.data()
    assert not ours.is_foreign and ours.contents(".absent") == b""


def test_a_read_ends_with_its_segment():
    ours = elf.Elf(sys.executable)
    last = [segment for segment in ours.segments if segment.type == elf.PT_LOAD][-1]
    assert len(ours.read_at(last.address + last.size - 3, 8)) == 3
    with pytest.raises(LookupError):
        ours.read_at(last.address + last.size, 1)
