"""A container's limits, in the files of both versions of cgroups."""

import pytest

from lahar.protocol import cgroups, system


@pytest.mark.parametrize(
    ("own", "files", "prefix"),
    [
        ("0::/pod/job", ("memory.max", "memory.current"), ""),
        ("4:memory:/pod/job", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_free_memory_is_within_every_cgroup_above_the_process(tmp_path, own, files, prefix):
    (tmp_path / "own").write_text(f"1:cpu:/other\n{own}\n")
    root = tmp_path / own.split(":")[1]
    for path, values in {"pod/job": ("max", 500), "pod": (1000, 900)}.items():
        (root / path).mkdir(parents=True, exist_ok=True)
        (root / path / "memory.stat").write_text(
            f"{prefix}active_file 20\n{prefix}inactive_file 30\n"
        )
        for name, value in zip(files, values, strict=True):
            (root / path / name).write_text(f"{value}\n")
    assert list(cgroups.memory_rooms(tmp_path / "own", tmp_path)) == [150]


@pytest.mark.parametrize(
    ("own", "unlimited", "limited"),
    [
        ("0::/pod/job", {"cpu.max": "max 100000"}, {"cpu.max": "150000 100000"}),
        (
            "3:cpu,cpuacct:/pod/job",
            {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000},
            {"cpu.cfs_quota_us": 75000, "cpu.cfs_period_us": 50000},
        ),
    ],
)
def test_a_cpu_quota_above_the_process_counts(tmp_path, own, unlimited, limited):
    (tmp_path / "own").write_text(f"1:cpuset:/other\n{own}\n")
    root = tmp_path / own.split(":")[1]
    (root / "pod/job").mkdir(parents=True)
    for path, files in {"pod/job": unlimited, "pod": limited}.items():
        for name, value in files.items():
            (root / path / name).write_text(f"{value}\n")
    assert list(cgroups.cpu_quotas(tmp_path / "own", tmp_path)) == [1.5]


def test_a_quota_of_half_a_core_leaves_one(monkeypatch):
    monkeypatch.setattr(system, "cpu_quotas", lambda: [64, 0.5])
    assert system.usable_cores() == 1
