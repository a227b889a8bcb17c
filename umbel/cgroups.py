"""The limits that Linux control groups, v1 or v2, put on this process.

A container's limit is on the process's own group. Slurm's and systemd's may be on any group above it.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

GROUPS = Path("/sys/fs/cgroup")
PROCESS = Path("/proc/self")
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""A limit, the use that counts towards it, and the prefix of the lines of `memory.stat` that include subgroups."""


def core_limits() -> Iterator[int]:
    """Yield the whole cores that each quota allows, which is at least one."""
    for group in _groups("cpu"):
        words = _text(group / "cpu.max") or f"{_text(group / 'cpu.cfs_quota_us')} {_text(group / 'cpu.cfs_period_us')}"
        quota_us, _, period_us = words.partition(" ")
        if quota_us.isdigit():  # No quota reads "max" or "-1".
            yield max(1, int(quota_us) // int(period_us))


def free_bytes() -> Iterator[int]:
    """Yield the memory that is left under each limit. The page cache counts as free, since the kernel reclaims it."""
    for group in _groups("memory"):
        for limit, use, prefix in _MEMORY_FILES:
            if (limit_bytes := _text(group / limit)).isdigit():
                sizes = dict(line.split() for line in _text(group / "memory.stat").splitlines())
                cache_bytes = sum(int(sizes.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(limit_bytes) - max(0, int(_text(group / use) or 0) - cache_bytes)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of its ancestors, as far up as they are mounted."""
    mounted = {words[4]: words[3] for words in map(str.split, _text(PROCESS / "mountinfo").splitlines())}
    for line in _text(PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = (GROUPS / controller).resolve() if controllers else GROUPS, PurePosixPath(name)
            root = mounted.get(str(top), "/")  # A container may be shown only its own branch.
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (top / group for group in (below, *below.parents))


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""
