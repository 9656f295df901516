import pytest

from ortprobe.util.errors import UsageError
from ortprobe.util.toml import read_toml


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_editor_gives_the_same_tables(tmp_path, encoding, newline):
    text = '[a]\nb = """grün\n日本"""\n'.replace("\n", newline)
    (tmp_path / "a.toml").write_bytes(text.encode(encoding))
    assert read_toml(tmp_path / "a.toml") == {"a": {"b": "grün\n日本"}}


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "No such file"), (b"a = 1\nb = \n", "not valid TOML.*line 2"), (b'a = "\xfc"', "not UTF-8")],
)
def test_an_unreadable_file_is_named(tmp_path, data, message):
    if data is not None:
        (tmp_path / "a.toml").write_bytes(data)
    with pytest.raises(UsageError, match=rf"a\.toml.*{message}"):
        read_toml(tmp_path / "a.toml")
