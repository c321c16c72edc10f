"""Memory as the operating system sees it. Run as a script, this measures one model in a fresh process."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from onnxfit.errors import UnmetError
from onnxfit.runtime.session import Feeds, RunError, Runnable, Session

_STATUS = Path("/proc/self/status")
_RUNS = 3


def available_memory() -> int | None:
    """What the machine, or the container, can still give. None where that is not known."""
    if not Path("/proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else None
    free, ceiling = _field(Path("/proc/meminfo"), "MemAvailable"), Path("/sys/fs/cgroup/memory.max")
    if ceiling.exists() and (text := ceiling.read_text().strip()).isdigit():
        return min(free, int(text) - _field(_STATUS, "VmRSS"))
    return free


def measure(model: Runnable, feeds: Feeds) -> int:
    """The bytes that three runs add to a process that has loaded a stock session."""
    if not _STATUS.exists():
        raise UnmetError("measuring memory needs Linux")
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
        if isinstance(model, bytes):
            Path(folder, "model.onnx").write_bytes(model)
        np.savez(Path(folder, "feeds.npz"), *feeds.values())
        path = Path(folder, "model.onnx") if isinstance(model, bytes) else model
        command = [sys.executable, "-m", __name__, str(path), str(Path(folder, "feeds.npz")), *feeds]
        environment = {
            **os.environ,
            "MALLOC_MMAP_THRESHOLD_": "65536",
        }  # freed blocks leave the process at once
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or "the process was killed, probably for lack of memory"
        raise UnmetError(f"cannot measure the model's memory: {cause}")
    return int(done.stdout)


def _field(path: Path, name: str) -> int:
    return 1024 * int(next(line for line in path.read_text().splitlines() if line.startswith(name)).split()[1])


def _measure_here(model: str, feeds_file: str, *names: str) -> int:
    feeds = dict(zip(names, np.load(feeds_file).values()))
    session = Session(Path(model), stock=True, threads=1)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    loaded = _field(_STATUS, "VmRSS")
    for _ in range(_RUNS):
        session.run(feeds)
    return _field(_STATUS, "VmHWM") - loaded


if __name__ == "__main__":
    try:
        print(_measure_here(*sys.argv[1:]))
    except RunError as error:
        sys.exit(str(error))
