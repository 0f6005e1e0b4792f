"""Sharing the cores with other programs. Threads wait for each other at every small operation, so one that has to
share its core holds up all the rest."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS_TO_LOOK = 0.1


@contextmanager
def making_room_for_neighbours(fewer_threads: bool) -> Iterator[None]:
    """Watches the cores while its block runs. The block must not import torch, which reads these settings once.

    Fewer threads help most, but change the order of sums. Threads that sleep while they wait change no bit. The user's
    own settings are never overruled.
    """
    if {"OMP_NUM_THREADS", "OMP_WAIT_POLICY"} & set(os.environ):
        yield
        return
    import psutil

    psutil.cpu_percent(percpu=True)
    started, worked = time.monotonic(), time.process_time()
    yield
    time.sleep(max(started + SECONDS_TO_LOOK - time.monotonic(), 0))
    loads, ours = psutil.cpu_percent(percpu=True), (time.process_time() - worked) / (time.monotonic() - started)
    own = [core for core in getattr(os, "sched_getaffinity", lambda _: range(len(loads)))(0) if core < len(loads)]
    busy = max(round(sum(loads[core] for core in own) / 100 - ours), 0)
    usual = round(len(own) * (psutil.cpu_count(logical=False) or len(loads)) / len(loads))  # as torch counts them
    if busy and fewer_threads:
        os.environ["OMP_NUM_THREADS"] = str(max(usual - busy, 1))
    elif busy:
        os.environ["OMP_WAIT_POLICY"] = "passive"
