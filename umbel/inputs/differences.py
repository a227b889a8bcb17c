"""What has changed between two scenarios."""

from collections.abc import Iterator
from typing import Any


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key, old value and new value of each change between two plain scenarios."""
    if key == "jobs" and [job["name"] for job in old] == [job["name"] for job in new]:
        old, new = ({job["name"]: job for job in jobs} for jobs in (old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new
