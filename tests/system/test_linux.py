import pytest

from ortprobe.system.linux import cgroup_limit, cgroup_room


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


@pytest.mark.parametrize(
    ("membership", "limit"),
    [("0::/a/b", 1000), ("0::/", None), ("0::/../pod/container", 500), ("4:memory:/", None)],
)
def test_the_limit_of_another_process_in_any_namespace(tmp_path, membership, limit):
    files = {"ours/a/memory.max": 1000, "ours/a/b/memory.max": 2000, "theirs/memory.max": 500}
    for name, size in (files | {"ours/memory/memory.limit_in_bytes": 2**63 - 4096}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(size))
    assert cgroup_limit(membership, tmp_path / "ours", tmp_path / "theirs") == limit
