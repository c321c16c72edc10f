"""Calls functions in a child process, so that a hang, a crash or a lack of memory ends only that."""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxfit.runtime.base import Allowance, OutOfMemoryError, OutOfTimeError, RunError

_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # starting NumPy's threads takes longer than most calls
}


class Child:
    """Starts on first use, and again after it has died. Calls from several threads take turns."""

    def __init__(self, preload: Sequence[str] = (), environment: Mapping[str, str] | None = None) -> None:
        self._preload = preload
        self._environment = {} if environment is None else environment
        self._process: subprocess.Popen[bytes] | None = None
        self.lock = threading.RLock()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def process(self) -> subprocess.Popen[bytes] | None:
        """The one that is alive, if any is."""
        return self._process if self._process is not None and self._process.poll() is None else None

    def start(self) -> subprocess.Popen[bytes]:
        """Returns without waiting for the child to be ready."""
        with self.lock:
            if (process := self.process) is None:
                self.stop()
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "onnxfit.runtime.serve", *self._preload],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={**_ENVIRONMENT, **os.environ, **self._environment, "PYTHONPATH": _search_path()},
                )
                self._process = process
            return process

    def call(self, function: str, *arguments: Any, allowance: Allowance) -> Any:
        """`function` is spelled `module:name`. Whatever goes wrong in the child is a RunError here."""
        with self.lock:
            process = self.start()
            assert process.stdin is not None
            assert process.stdout is not None
            overdue = threading.Event()

            def end_call() -> None:
                overdue.set()
                process.kill()

            timer = threading.Timer(min(allowance.seconds, threading.TIMEOUT_MAX), end_call)
            try:
                timer.start()
                pickle.dump((function, arguments, allowance), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                reply = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                self.stop()
                if overdue.is_set():
                    raise OutOfTimeError(f"it did not finish within {allowance.seconds:.0f} s") from error
                raise _cause_of_death(process.returncode) from error
            except BaseException:  # Ctrl-C
                self.stop()
                raise
            finally:
                timer.cancel()
        if isinstance(reply, RunError):
            raise type(reply)(without_folders(str(reply), [path for path in arguments if isinstance(path, Path)]))
        return reply

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with suppress(OSError), process:
                process.kill()
            process.wait()


def without_folders(message: str, paths: Sequence[Path]) -> str:
    """A runtime's messages go into reports, which are shared, so they keep only the names of these files."""
    folders = {str(parent) for path in paths for parent in (path.absolute().parent, path.resolve().parent)}
    for folder in sorted(folders - {os.sep}, key=len, reverse=True):
        message = message.replace(folder + os.sep, "").replace(folder, ".")
    return message


def shared() -> Child:
    """The child that holds this process's sessions. It stays between jobs, which then need not wait for one."""
    return _shared_by(os.getpid())


@functools.cache
def _shared_by(pid: int) -> Child:
    """A fork of this process gets a child of its own."""
    child = Child(preload=["onnxfit.runtime.session"])
    atexit.register(lambda: child.stop() if os.getpid() == pid else None)
    return child


def _search_path() -> str:
    """The child finds what this process finds, even where a notebook has changed `sys.path`."""
    home = Path(__file__).parents[2]
    return os.pathsep.join([*(os.path.abspath(entry) for entry in sys.path if entry), str(home)])


def _cause_of_death(status: int) -> RunError:
    if status >= 0:
        return RunError(f"the runtime's process ended with status {status}")
    if -status == signal.SIGKILL:
        return OutOfMemoryError("the runtime's process was killed, probably for lack of memory")
    return RunError(f"the runtime crashed: {signal.strsignal(-status)}")
