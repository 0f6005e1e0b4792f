"""When one process of a job fails, all of them must end, or they hold their GPUs until the job's time is up.

An orderly exit cannot do that: under NCCL it waits for the other ranks, which are waiting for this one.
"""

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import redirect_stderr, suppress
from functools import cache
from typing import Any

SECONDS_TO_CLEAN_UP = 30.0
SECONDS_TO_SAVE = 60.0
SECONDS_TO_FOLLOW = 5.0  # a rank that loses the first one may be about to end by itself
_FAILED = "fire-train/failed"


def _store() -> Any:
    """The job's key-value store, or None if this process has not joined a job."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.distributed_c10d._get_default_store()
    return None


def leave_job(code: int) -> None:
    """End at once, if this process is one of several. It has already said why."""
    if (store := _store()) is None:
        return

    def tell_the_others() -> None:
        with suppress(RuntimeError):
            store.set(_FAILED, "1")

    (telling := threading.Thread(target=tell_the_others, daemon=True)).start()
    telling.join(2)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def leave_job_soon(error: BaseException) -> None:
    """A deadline for the clean-up that follows `error`, since that too may wait for the device or the network."""

    def leave() -> None:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        leave_job(1)

    timer = threading.Timer(SECONDS_TO_CLEAN_UP, leave)
    timer.daemon = True
    timer.start()


@cache
def leave_job_on_uncaught_errors() -> None:
    report, stderr = sys.excepthook, sys.stderr

    def report_and_leave(*error: Any) -> None:
        with redirect_stderr(stderr):  # torch's own hook, which calls this one, holds the text back until it returns
            report(*error)
            leave_job(1)

    sys.excepthook = report_and_leave


@cache
def follow_parent(parent: int, save_first: bool) -> None:
    """End when the process that started this one does. Saving is possible only if that was not itself a rank."""
    import psutil

    def watch() -> None:
        while os.getppid() == parent and psutil.pid_exists(parent):  # Windows never gives an orphan a new parent
            time.sleep(0.2)
        if save_first:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(SECONDS_TO_SAVE)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@cache
def follow_other_ranks() -> None:
    """End when another rank fails. This is for srun, which by default lets a job's other tasks run on."""
    ending = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # the store lives in the first rank, and ends with it
            while (store := _store()) is None or not store.check([_FAILED]):
                if ending.wait(1):
                    return
        if not ending.wait(SECONDS_TO_FOLLOW):
            print(f"Rank {os.environ['RANK']} stops, because another rank has ended.", file=sys.stderr)
            leave_job(1)

    def stop_watching() -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        ending.set()
        watcher.join(2)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    atexit.register(stop_watching)
