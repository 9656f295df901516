import pytest

from ortprobe.errors import UsageError
from ortprobe.system.files import read_toml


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


def test_a_key_may_have_100_parts(tmp_path):
    (tmp_path / "a.toml").write_text("a." * 99 + "a = 1")
    assert list(read_toml(tmp_path / "a.toml")) == ["a"]
    (tmp_path / "a.toml").write_text("a." * 100 + "a = 1")
    with pytest.raises(UsageError, match="more than 100 dotted parts"):
        read_toml(tmp_path / "a.toml")


def test_a_huge_file_is_refused(tmp_path):
    with open(tmp_path / "a.toml", "wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(UsageError, match="larger than the limit of 64 MB"):
        read_toml(tmp_path / "a.toml")
