"""The child process. It answers pickled calls on its standard input until that closes.

Its arguments name modules to import at once, while the parent is still busy with other work.
"""

from __future__ import annotations

import importlib
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
from typing import Any

from onnxfit.runtime import system
from onnxfit.runtime.base import Allowance, OutOfMemoryError, RunError


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # compilers print their progress
    for module in sys.argv[1:]:
        importlib.import_module(module)
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    while True:
        replies.write(_answer(*calls.get()))
        replies.flush()


def _listen(calls: queue.SimpleQueue[Any]) -> None:
    """The pipe closes however the parent ends, and this process then ends too, even in the middle of a run."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _answer(function: str, arguments: tuple[Any, ...], allowance: Allowance) -> bytes:
    """The pickled result, or the pickled RunError."""
    try:
        _limit_memory(allowance.bytes)
        return pickle.dumps(pkgutil.resolve_name(function)(*arguments), pickle.HIGHEST_PROTOCOL)
    except RunError as error:
        return pickle.dumps(error)
    except MemoryError:
        return pickle.dumps(OutOfMemoryError("it ran out of memory"))
    except Exception as error:
        return pickle.dumps(RunError(f"{type(error).__name__}: {error}"))
    finally:
        _limit_memory(None)


def _limit_memory(more: int | None) -> None:
    """An allocation then fails, where otherwise the system would kill whichever process it likes."""
    if sys.platform == "linux":
        import resource

        free = system.available_memory()
        wanted = system.own_bytes("VmData") + min(size for size in (more, free) if size is not None)
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        limit = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


if __name__ == "__main__":
    main()
