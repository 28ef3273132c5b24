"""This machine's GPUs, cores and memory, within its container's limits."""

import os
from pathlib import Path

_ROOT = Path("/")


def has_nvidia_gpu(root: Path = _ROOT) -> bool:
    """Whether there is a GPU that CUDA_VISIBLE_DEVICES does not hide, even with no driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(root.glob("dev/nvidia[0-9]*")) or (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    return any(
        _read(device / "vendor") == "0x10de" and _read(device / "class").startswith("0x03")
        for device in root.glob("sys/bus/pci/devices/*")
    )


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores that this process may use. Hyperthreads add no arithmetic throughput."""
    if hasattr(os, "sched_getaffinity"):
        cpus = root / "sys/devices/system/cpu"
        allowed = os.sched_getaffinity(0)
        cores = len({_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    else:
        cores = os.cpu_count() or 1
    return min(cores, core_quota(root) or cores)


def core_quota(root: Path = _ROOT) -> int | None:
    """The cgroup's CPU quota in whole cores, or None if there is no limit."""
    limits = []
    for group in _cgroups(root, "cpu"):
        cgroup_v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or cgroup_v1
        if quota.isdigit():
            limits.append(max(1, int(quota) // int(period)))
    return min(limits, default=None)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that could be used without swapping or being killed."""
    free = 1024 * _read_fields(root / "proc/meminfo").get("MemAvailable:", 0)
    # macOS has no such figure, so half of its memory is taken to be free.
    free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = _read_fields(group / "memory.stat")
            reclaimable = stat.get("total_inactive_file", stat.get("inactive_file", 0))
            free = min(free, int(limit) - int(used) + reclaimable)
    return max(0, free)


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup folders and their ancestors, in versions 1 and 2."""
    groups = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            groups += [mount / folder for folder in (own, *own.parents)]
    return groups


def _read_fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
