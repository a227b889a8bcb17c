from types import SimpleNamespace

import pytest

from umbel import cgroups, machine
from umbel.inputs.scenario_file import load_scenario

GB = 2**30
V2, V1 = "0::/slurm/job/step", "5:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n2:cpuset:/other\n0::/"
UNLIMITED = 9223372036854771712


def stat(prefix="", **sizes_gb):
    return "\n".join(f"{prefix}{name} {size * GB}" for name, size in sizes_gb.items())


@pytest.fixture
def workers(tmp_path, monkeypatch, small):
    """Return the default number of workers on 16 cores and 64 GB, given the files of the control groups."""
    monkeypatch.setattr(cgroups, "GROUPS", tmp_path / "groups")
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GB))

    def count(membership, files):
        if membership:
            (tmp_path / "cgroup").write_text(membership + "\n")
        for name, text in files.items():
            (cgroups.GROUPS / name).parent.mkdir(parents=True, exist_ok=True)
            (cgroups.GROUPS / name).write_text(f"{text}\n")
        return machine.fitting_workers(load_scenario(small))

    return count


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 16),
        (V2, {"slurm/job/memory.max": "max", "slurm/job/cpu.max": "max 100000"}, 16),
        (V1, {"memory/memory.limit_in_bytes": UNLIMITED, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, 16),
        ("0::/", {"memory.max": 2 * GB, "memory.current": 0}, 1),
        ("0::/", {"memory.max": 2 * GB, "memory.current": 3 * GB}, 1),
        ("0::/", {"memory.max": 9 * GB, "memory.current": 2 * GB}, 3),
        (V2, {"slurm/job/step/memory.max": 8 * GB, "slurm/other/memory.max": 2 * GB}, 4),
        (V2, {"slurm/job/step/memory.max": 8 * GB, "slurm/memory.max": 20 * GB, "slurm/memory.current": 16 * GB}, 2),
        (V2, {"slurm/job/memory.max": "max", "slurm/job/memory.high": 6 * GB}, 3),
        (
            V2,
            {
                "slurm/memory.max": 16 * GB,
                "slurm/memory.current": 16 * GB,
                "slurm/memory.stat": stat(anon=2, file=14, shmem=4, active_file=6, inactive_file=4),
            },
            5,
        ),
        (
            V1,
            {
                "memory/slurm/job/step/memory.limit_in_bytes": UNLIMITED,
                "memory/slurm/job/memory.limit_in_bytes": 16 * GB,
                "memory/slurm/job/memory.usage_in_bytes": 16 * GB,
                "memory/slurm/job/memory.stat": stat(active_file=0, total_active_file=6, total_inactive_file=2),
            },
            4,
        ),
        (V1, {"memory/memory.limit_in_bytes": 4 * GB}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (V2, {"slurm/job/step/cpu.max": "800000 100000", "slurm/cpu.max": "175000 50000"}, 3),
        (V1, {"cpu/slurm/job/cpu.cfs_quota_us": 500000, "cpu/slurm/job/cpu.cfs_period_us": 100000}, 5),
        (V1, {"cpu/other/cpu.cfs_quota_us": 100000, "cpu/other/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_default_workers_heed_the_tightest_limit(workers, membership, files, expected):
    assert workers(membership, files) == expected


def test_a_container_that_is_shown_only_its_own_branch(workers, tmp_path):
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 /slurm/job {cgroups.GROUPS}/memory ro - cgroup cgroup rw,memory\n")
    files = {"memory/memory.limit_in_bytes": 20 * GB, "memory/step/memory.limit_in_bytes": 6 * GB}
    assert workers(V1, files) == 3
