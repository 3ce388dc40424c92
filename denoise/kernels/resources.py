"""The CPU cores and memory available to this process, within container and Slurm limits.

The control group files are those of the kernel's cgroup-v1 and cgroup-v2 documentation.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
SLURM_MEMORY_UNIT_BYTES = 2**20


def get_available_cores() -> int:
    """Return the minimum of the CPU affinity, any cgroup CPU quota, and Slurm's allocation."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    limits = [core_count or 1, _get_slurm_cores()]
    for cgroup in _iter_cgroup_directories("cpu"):
        quota = _read_cgroup_limits(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(filter(None, limits))


def get_total_memory() -> int:
    """Return the physical memory in bytes, or this process's cgroup or Slurm limit if lower."""
    import psutil

    megabytes = (
        _read_environment_int("SLURM_MEM_PER_NODE")
        or _read_environment_int("SLURM_MEM_PER_CPU") * _get_slurm_cores()
    )
    limits = [psutil.virtual_memory().total, megabytes * SLURM_MEMORY_UNIT_BYTES]
    for cgroup in _iter_cgroup_directories("memory"):
        limits += _read_cgroup_limits(cgroup, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(filter(None, limits))


def get_available_memory() -> int:
    """Return the number of bytes that this process can still allocate."""
    import psutil

    unused_bytes = get_total_memory() - psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available, unused_bytes))


def _get_slurm_cores() -> int:
    return _read_environment_int("SLURM_CPUS_PER_TASK") or _read_environment_int(
        "SLURM_CPUS_ON_NODE"
    )


def _read_environment_int(name: str) -> int:
    """Return the integer in the environment variable `name`, or 0."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, whose limits also apply."""
    try:
        memberships = CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:  # not Linux
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = PurePosixPath(path.lstrip("/"))
            yield from (root / directory for directory in (cgroup, *cgroup.parents))


def _read_cgroup_limits(cgroup: Path, *file_names: str) -> list[int]:
    """Return the limits in the files that exist, omitting "max" and -1 (unlimited)."""
    tokens = []
    for file_name in file_names:
        with suppress(OSError):
            tokens += (cgroup / file_name).read_text().split()
    return [int(token) for token in tokens if token.isdecimal()]
