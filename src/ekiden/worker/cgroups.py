"""The limits that a container, a service manager or a batch system puts on this process. Linux has two layouts."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quota() -> float | None:
    """In cores."""
    quotas = []
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if words and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_headrooms() -> Iterator[int]:
    """Bytes left under each limit. File cache gives way; anonymous and shared memory do not."""
    for folder in _folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            usage = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            names = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")
            yield max(int(limit[0]) - sum(usage.get(name, 0) for name in names), 0)


def _folders(controller: str) -> Iterator[Path]:
    """This process's group and all above it. Inside a container, only the top one may exist."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (ROOT / (controllers and controller) / level for level in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
