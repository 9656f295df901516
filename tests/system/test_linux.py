import pytest

from ortprobe.system.linux import cgroup_room


@pytest.mark.parametrize(
    ("membership", "folder", "names", "stat"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current"), "inactive_file 30"),
        (
            "5:cpu:/\n4:memory:/a/b",
            "memory/a",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "inactive_file 1\ntotal_inactive_file 30",
        ),
    ],
)
def test_the_limit_of_a_parent_cgroup_counts(tmp_path, membership, folder, names, stat):
    (tmp_path / folder / "b").mkdir(parents=True)
    files = {names[0]: "1000", names[1]: "400", "memory.stat": stat, f"b/{names[0]}": "max"}
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    assert list(cgroup_room(membership, tmp_path)) == [630]
