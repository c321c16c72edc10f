"""The processor and the memory, as the operating system sees them."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

STATUS = Path("/proc/self/status")
_MEMINFO = Path("/proc/meminfo")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CPUINFO = Path("/proc/cpuinfo")


def kind_of_machine() -> str:
    """Such as `Linux x86_64, AMD EPYC 7B13`. It says nothing of which machine this is, or whose."""
    named = re.search(r"^model name\s*: (.+)", _CPUINFO.read_text(), re.MULTILINE) if _CPUINFO.exists() else None
    return f"{platform.system()} {platform.machine()}" + (f", {named[1]}" if named else "")


def available_memory() -> int | None:
    """What the machine, or the container, can still give. None where that is not known."""
    if not _MEMINFO.exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else None
    free = _field(_MEMINFO, "MemAvailable")
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(free, int(text) - own_bytes("VmRSS"))
    return free


def own_bytes(name: str) -> int:
    """A figure of this process, such as VmRSS. Linux only."""
    return _field(STATUS, name)


def _field(path: Path, name: str) -> int:
    line = next(line for line in path.read_text().splitlines() if line.startswith(name))
    return 1024 * int(line.split()[1])
